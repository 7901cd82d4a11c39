"""The ASPRS classification codes of LAS files."""

NEVER_CLASSIFIED, OTHER, GROUND, VEGETATION, BUILDING = 0, 1, 2, 5, 6
UNCLASSIFIED, NOISE = (NEVER_CLASSIFIED, OTHER), (7, 18)

# The first code of each class is the one that is written.
AERIAL_CLASSES = {
    "other": [OTHER],
    "ground": [GROUND],
    "vegetation": [VEGETATION, 4, 3],
    "building": [BUILDING],
}

ASPRS_NAMES = {
    "0": "never classified", "1": "unclassified", "2": "ground", "3": "low vegetation",
    "4": "medium vegetation", "5": "high vegetation", "6": "building", "7": "low noise",
    "9": "water", "10": "rail", "11": "road", "17": "bridge deck", "18": "high noise",
}  # fmt: skip
