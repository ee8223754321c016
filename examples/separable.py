"""A block of your own: MobileNet's depthwise separable convolution, in place of any 3x3 Conv.

ghostgraft search --block examples/separable.py --data my-data --model yolov5n --out runs/separable
"""

from torch import nn
from ultralytics.nn.modules import Conv

from ghostgraft.search_spaces.options import Option


class SeparableConv(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.depthwise = Conv(in_channels, in_channels, 3, stride, g=in_channels, act=False)
        self.pointwise = Conv(in_channels, out_channels)

    def forward(self, features):
        return self.pointwise(self.depthwise(features))


class Separable(Option):
    def fits(self, layer):
        return type(layer) is Conv and layer.conv.kernel_size == (3, 3)

    def build(self, layer):
        return SeparableConv(layer.conv.in_channels, layer.conv.out_channels, layer.conv.stride[0])


OPTIONS = {"separable": Separable()}
