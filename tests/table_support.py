"""Real rows in raw units: Wisconsin breast cancer (Wolberg, Street and Mangasarian)."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer


def patients():
    """Numbers, a category that is cut from one, gaps, an identifier, and a label of words."""
    data = load_breast_cancer(as_frame=True)
    cells = data.frame
    return pd.DataFrame(
        {
            "patient id": [f"P{number:04}" for number in cells.index],
            "radius": cells["mean radius"],
            "area": cells["worst area"],
            "texture": cells["worst texture"].mask(cells.index % 7 == 2),
            "surface": np.where(cells["worst smoothness"] > 0.13, "rough", "smooth"),
            "outcome": data.target_names[data.target],
        }
    )


def save_sites(folder, frame):
    folder.mkdir(exist_ok=True)
    for number, name in enumerate(("east", "north", "south")):
        frame[number::3].to_csv(folder / f"{name}.csv", index=False)
    return folder
