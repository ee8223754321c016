"""The size of an anchor-free head, which stock ultralytics derives from `reg_max` and its first level's input."""

from pydantic import BaseModel


class HeadSpec(BaseModel, frozen=True):
    """What the cost of a stock head depends on, besides its inputs. Runs store it in run.json."""

    class_count: int
    reg_max: int  # the bins in which the baseline predicts each side of a box
    is_depthwise: bool  # whether the class branch has depthwise separable convolutions
    head_count: int  # YOLO26 has a second, one-to-one head, which inference does not run
    positions: dict[str, int]  # the height times the width of each level

    def compute_level_cost(
        self, level: str, input_channels: int, first_level_channels: int, reg_max: int
    ) -> tuple[float, float, float, float]:
        """Return the `CostVector` of one level's branches.

        Args:
            level: The name of the level.
            input_channels: The channel count of its input.
            first_level_channels: The same for the head's first level.
            reg_max: The number of bins for each side of a box.
        """
        box_width = max(16, first_level_channels // 4, 4 * reg_max)
        class_width = max(first_level_channels, min(self.class_count, 100))
        # Each convolution as its weights per output channel, and its output channels.
        normalized = [(9 * input_channels, box_width), (9 * box_width, box_width)]
        for channels in (input_channels, class_width):
            normalized += (
                [(9, channels), (channels, class_width)] if self.is_depthwise else [(9 * channels, class_width)]
            )
        biased = [(box_width, 4 * reg_max), (class_width, self.class_count)]
        convs = normalized + biased
        weight_count = sum(fan_in * width for fan_in, width in convs)
        channel_count = sum(width for _, width in convs)
        params = weight_count + channel_count + sum(width for _, width in normalized)
        positions = self.positions[level]
        return (
            self.head_count * params,
            self.head_count * 2 * weight_count * positions / 1e9,
            self.head_count * channel_count * positions / 1e6,
            self.head_count * len(convs),
        )

    def compute_decoding_cost(self, levels: list[str], reg_max: int) -> tuple[float, float, float, float]:
        """Return the `CostVector` of the convolution that turns `reg_max` bins into distances, at these `levels`."""
        if reg_max == 1:
            return 0, 0, 0, 0
        return reg_max, 2 * self.count_box_bins(levels, reg_max) / 1e9, 0, 1

    def count_box_bins(self, levels: list[str], reg_max: int) -> int:
        """Return the number of values that box decoding reads, at these `levels` and with this `reg_max`."""
        return 4 * reg_max * sum(self.positions[level] for level in levels)
