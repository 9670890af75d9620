"""Exports a pretrained ResNet-18 for grey images of ten classes. It needs torch, timm and onnxscript."""

import timm
import torch

model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=10).eval()
torch.onnx.export(
    model,
    (torch.zeros(2, 1, 28, 28),),
    "resnet18.onnx",
    input_names=["x"],
    dynamic_shapes=[{0: torch.export.Dim("batch")}],
    optimize=False,  # keeps the batch norms, which the optimizer would fold into the convolutions
)
