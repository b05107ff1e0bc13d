"""The words for each augmentation, in the log and in the paragraph of methods."""

# By the setting of a training. A check on validation may have turned the first four off.
AUGMENTATIONS = {
    "flip": "horizontal flips",
    "flip_vertical": "vertical flips",
    "quarter_turns": "quarter turns",
    "shift": "shifts",
    "rotate": "rotation",
    "zoom": "zoom",
    "brightness": "changes of brightness",
    "erase": "random erasing",
    "mix": "mixing of examples",
    "flip_vertical?": "vertical flips, if a check on validation allowed them",
    "quarter_turns?": "quarter turns, if a check on validation allowed them",
}
