"""Made-up files in KITTI's layout, and the geometry that its development kit defines."""

import numpy as np

P2 = np.array([[710.0, 0, 612, 44], [0, 710, 178, 0.2], [0, 0, 1, 0.003]])


def rotation(axis, angle):
    """Right-handed, about x, y or z."""
    i, j = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.eye(3)
    matrix[[i, i, j, j], [i, j, i, j]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
    return matrix


class Rig:
    """A camera that is turned by `pan` and tilted by about `tilt` against the LiDAR."""

    def __init__(self, pan=0.02, tilt=0.01):
        self.rectify = rotation(1, 0.03) @ rotation(2, tilt)
        axes = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
        self.turn = rotation(0, tilt) @ axes @ rotation(2, pan)
        self.shift = np.array([0.05, -0.08, -0.3])

    def text(self):
        matrices = {
            "P0": P2 * [1, 1, 1, 0],
            "P2": P2,
            "P3": P2 * [1, 1, 1, -8],
            "R0_rect": self.rectify,
            "Tr_velo_to_cam": np.c_[self.turn, self.shift],
            "Tr_imu_to_velo": np.eye(3, 4),
        }
        return "".join(
            f"{key}: {' '.join(f'{value:.12e}' for value in matrix.flat)}\n"
            for key, matrix in matrices.items()
        )

    def to_lidar(self, points):
        return (points @ self.rectify - self.shift) @ self.turn


def in_camera(box, places):
    """Places run from -0.5 to 0.5 along the length and width, and from 0 to 1 upwards."""
    height, width, length, x, y, z, rotation_y = box
    along, across, up = np.transpose(places)
    offsets = rotation(1, rotation_y) @ [along * length, -up * height, across * width]
    return offsets.T + np.array([x, y, z])


def corners(box):
    """In the order of `ops.box_corners`."""
    face = [(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]
    return in_camera(box, [(*corner, up) for up in (0, 1) for corner in face])


def pixels(points):
    projected = np.c_[points, np.ones(len(points))] @ P2.T
    return projected[:, :2] / projected[:, 2:]


def label_line(name, box):
    return f"{name} 0.25 1 -0.5 10 20 30.5 40 {' '.join(map(str, box))}\n"


def dont_care_line(rectangle):
    return f"DontCare -1 -1 -10 {' '.join(map(str, rectangle))} -1 -1 -1 -1000 -1000 -1000 -10\n"


def write_frame(root, name, objects, seed=0):
    """Flat ground, and points in each (class, box): a tall half at its front, a low one behind."""
    rng, rig = np.random.default_rng(seed), Rig()
    parts = [rng.uniform([-8, 1.7, -5], [8, 1.72, 16], (1000, 3))]
    for _, box in objects:
        places = rng.uniform([-0.48, -0.48, 0.05], [0.48, 0.48, 0.95], (200, 3))
        places[places[:, 0] < 0, 2] *= 0.5
        parts.append(in_camera(box, places))
    xyz = rig.to_lidar(np.concatenate(parts))
    for folder in ("velodyne", "label_2", "calib"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    np.c_[xyz, rng.random(len(xyz))].astype("<f4").tofile(root / f"velodyne/{name}.bin")
    (root / f"label_2/{name}.txt").write_text("".join(label_line(*each) for each in objects))
    (root / f"calib/{name}.txt").write_text(rig.text())
