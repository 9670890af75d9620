// What the streams ask of NCCL.
#pragma once

#include "standin.h"

namespace standin {

// Ends the process if a call of NCCL's that is still in progress is yet to put its work on this stream.
void require_enqueued(const Stream* stream);

}  // namespace standin
