// Counts the bytes that launches read and write.
#include "standin.h"

namespace standin {

void moved(size_t) {}

}  // namespace standin
