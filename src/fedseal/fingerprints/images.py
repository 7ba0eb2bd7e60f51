"""How much of a score an offset's image in a later model could explain.

A recipient's uploads go into the later models, and with them a part of its offset: its image.
Whatever is made from those models holds the image too, though the recipient leaked nothing.
"""

import numpy as np

IMAGE_FACTOR = 2
"""Training reshapes an image, so a suspect may show more of it than the later model does."""
_MAGNIFICATION = 4
_MOST_MAGNIFIED = 0.4
"""The largest share that is put down to a hidden extrapolation, so that a copy is still named."""
_BY_CHANCE, _SURE, _LIKELY = 4, 3, 1
"""Sizes of an image, in its standard errors."""


def explained_by_image(
    image: np.ndarray, error: np.ndarray, lengths: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """The largest of three bounds on what an image adds to the suspect's product with the noise.

    Each argument has a column for each of the suspect's two residuals.

    Args:
        image: The size of each recipient's product, with the later model in the suspect's place.
        error: The standard error of that product, which grows with the later model's move.
        lengths: The standard error of the suspect's own product.
        gains: What a whole offset would add to a product.
    """
    distance = lengths / error.clip(min=1e-30)
    # A suspect near the round holds little of a later model's move, and so of its chance image.
    by_chance = np.minimum(image, _BY_CHANCE * error)
    inherited = image - by_chance + np.minimum(distance, 1.0) * by_chance
    # A suspect far beyond the later model may be an extrapolation, which magnifies the image.
    extrapolated = distance[0] * (image - _SURE * error)
    # A thief can also extrapolate, and then train most of that move away.
    likely = (image - _LIKELY * error).clip(max=inherited)
    hidden = (_MAGNIFICATION * likely).clip(max=_MOST_MAGNIFIED * gains)
    return np.maximum.reduce([IMAGE_FACTOR * inherited, extrapolated, hidden])
