"""ResNet, ViT and DINOv2 backbones."""
