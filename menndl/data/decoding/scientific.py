"""Decode NIfTI, DICOM, FITS, NumPy and MATLAB files, each of which holds one signal, image or volume."""

import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from menndl.data.dataset import MOST_VALUES_IN_A_FILE
from menndl.data.decoding.samples import BadImageError, Decoded, channels_last
from menndl.errors import MenndlError

_DICOM_SUFFIXES, _NIFTI_SUFFIXES = {".dcm", ".dicom", ".ima"}, {".nii", ".nii.gz"}
_FITS_SUFFIXES = {".fits", ".fit", ".fts", ".fits.gz", ".fz"}
SCIENTIFIC_SUFFIXES = _DICOM_SUFFIXES | _NIFTI_SUFFIXES | _FITS_SUFFIXES
SAMPLE_ARRAY_SUFFIXES = {".npy", ".mat"}
# A third axis up to this long is taken for bands, and a longer one for depth.
_MOST_BANDS = 16
_SPACING_REMARK = "the volume is turned to the patient's axes, and the spacing of its voxels is not used"


def suffix_of(path: Path) -> str:
    """Give a file's ending in lower case, with both parts of one such as `.nii.gz`."""
    suffix = path.suffix.lower()
    return path.with_suffix("").suffix.lower() + suffix if suffix == ".gz" else suffix


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def is_dicom(path: Path) -> bool:
    """Tell a DICOM file by its ending or, since scanners write names such as IM0001 and 1.2.840, by its first bytes."""
    if suffix_of(path) in _DICOM_SUFFIXES:
        return True
    if (not path.suffix or path.suffix[1:].isdecimal()) and path.name.upper() != "DICOMDIR":
        with suppress(OSError), path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    return False


def is_scientific(path: Path) -> bool:
    return suffix_of(path) in SCIENTIFIC_SUFFIXES or is_dicom(path)


def decode_scientific(path: Path, dims: int | None) -> Decoded:
    """Decode a file, or a folder of DICOM slices. The values are physical ones, as floats."""
    remarks, suffix = list[str](), suffix_of(path)
    readers: dict[str, Callable[[Path, int | None, list[str]], np.ndarray]] = {".npy": _numpy, ".mat": _matlab}
    readers |= dict.fromkeys(_NIFTI_SUFFIXES, _nifti) | dict.fromkeys(_FITS_SUFFIXES, _fits)
    if not path.exists():
        raise BadImageError("is missing")
    try:
        with warnings.catch_warnings(action="ignore"):
            pixels = (_dicom if path.is_dir() else readers.get(suffix, _dicom))(path, dims, remarks)
    except (BadImageError, MenndlError, MemoryError):
        raise
    except Exception as error:
        # The libraries raise errors of many kinds on a damaged file.
        raise BadImageError(f"cannot be decoded ({error})") from None
    if pixels.dtype.kind not in "buif":
        raise BadImageError(f"holds {pixels.dtype} values, but pixels must be real numbers")
    return Decoded(pixels.astype(np.result_type(pixels.dtype, "f4").newbyteorder("=")), remarks)


def is_dicom_series(files: Sequence[Path]) -> bool:
    """Tell whether these files are slices of one scan, each at its own position."""
    pydicom = _library("pydicom", "dicom")
    with suppress(Exception):
        slices = [pydicom.dcmread(file, stop_before_pixels=True) for file in files]
        positions = {tuple(each.ImagePositionPatient) for each in slices}
        return len({each.SeriesInstanceUID for each in slices}) == 1 < len(positions) == len(slices)
    return False


def _library(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise MenndlError(
            f"These files need {package}, which menndl's extra `{extra}` has. Install it with: pip install {package}"
        ) from None


def _require_small(shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_VALUES_IN_A_FILE:
        raise BadImageError(f"has shape {tuple(shape)}, and the limit is {MOST_VALUES_IN_A_FILE:,} values")


def _arranged(array: np.ndarray, dims: int | None, remarks: list[str]) -> np.ndarray:
    """Put the channels of an array last, where the format does not say what its axes are."""
    array = np.squeeze(array)
    if dims is None:
        dims = 2 if array.ndim == 3 and min(array.shape) <= _MOST_BANDS else min(max(array.ndim, 1), 3)
        if array.ndim == 3 and min(array.shape) > 4:
            remarks.append(f"the third axis is taken for {'channels' if dims == 2 else 'depth'} (see --dims)")
    if array.ndim - dims not in (0, 1) or array.dtype.kind not in "buif" or not array.size:
        raise BadImageError(f"holds {array.dtype} values of shape {array.shape}, which do not fit --dims {dims}")
    return channels_last(array[None], "", dims=dims)[0]


def _numpy(path: Path, dims: int | None, remarks: list[str]) -> np.ndarray:
    _require_small((array := np.load(path, mmap_mode="r", allow_pickle=False)).shape)
    return _arranged(array, dims, remarks)


def _matlab(path: Path, dims: int | None, remarks: list[str]) -> np.ndarray:
    from scipy.io import matlab

    def only(shapes: dict[str, Sequence[int]]) -> str:
        if len(names := [name for name, shape in shapes.items() if math.prod(shape) > 1]) != 1:
            raise BadImageError(f"holds {len(names)} arrays, and a file for one example must hold one")
        _require_small(shapes[names[0]])
        return names[0]

    if h5py.is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:
            name = only({name: each.shape for name, each in file.items() if isinstance(each, h5py.Dataset)})
            # MATLAB stores its axes in reverse.
            return _arranged(file[name][()].T, dims, remarks)
    name = only({name: shape for name, shape, kind in matlab.whosmat(path) if kind not in ("char", "cell", "struct")})
    return _arranged(matlab.loadmat(path, variable_names=[name])[name], dims, remarks)


def _fits(path: Path, dims: int | None, remarks: list[str]) -> np.ndarray:
    with _library("astropy.io.fits", "fits").open(path, memmap=False) as units:
        if images := [unit for unit in units if unit.is_image and unit.shape]:
            remarks += ["only the first of a FITS file's images is used"] * bool(images[1:])
            _require_small(images[0].shape)
            return _arranged(images[0].data, dims, remarks)
        for table in (unit for unit in units if not unit.is_image and "flux" in map(str.lower, unit.columns.names)):
            remarks.append("the signal is the column `flux` of a FITS table, and its wavelengths are not used")
            return _arranged(np.asarray(table.data["flux"]), dims, remarks)
    raise BadImageError("holds neither an image nor a table with a column `flux`")


def _nifti(path: Path, dims: int | None, remarks: list[str]) -> np.ndarray:
    image = _library("nibabel", "nifti").load(path)
    _require_small(image.shape)
    values = image.get_fdata(dtype=np.float32)
    values = values.reshape(*(*values.shape, 1, 1)[:3], -1)
    # NIfTI's world runs to the right and the front, and DICOM's to the left and the back.
    volume = _along_patient_axes(values, (image.affine[:3, :3] * [[-1], [-1], [1]]).T)
    remarks += ["the fourth axis is taken for channels"] * (volume.shape[3] > 1)
    return _as_dims(volume, dims, remarks)


def _dicom(path: Path, dims: int | None, remarks: list[str]) -> np.ndarray:
    pydicom, processing = (_library(name, "dicom") for name in ("pydicom", "pydicom.pixels"))
    files = (
        [each for each in sorted(path.iterdir()) if each.name[0] != "." and is_dicom(each)] if path.is_dir() else [path]
    )
    slices = [pydicom.dcmread(file, defer_size=2**16) for file in files]
    if (series := len({each.get("SeriesInstanceUID") for each in slices})) != 1:
        raise BadImageError(f"holds {series} DICOM series, and a folder must hold one")
    first, directions = slices[0], None
    _require_small((len(slices), int(first.get("NumberOfFrames") or 1), first.Rows, first.Columns))
    if slices[1:]:
        slices, directions = _in_order(slices, remarks)
    frames = []
    for each in slices:
        values = processing.apply_modality_lut(each.pixel_array, _rescaling_of(each)).astype(np.float32)
        if each.get("PhotometricInterpretation") == "MONOCHROME1":
            remarks.append("a MONOCHROME1 image is inverted, so that white is highest")
            ends = np.array([0, 2**each.BitsStored - 1]) - each.PixelRepresentation * 2 ** (each.BitsStored - 1)
            values = np.float32(processing.apply_modality_lut(ends, _rescaling_of(each)).sum()) - values
        frames.append(values.reshape(-1, each.Rows, each.Columns, each.SamplesPerPixel))
    remarks[:] = dict.fromkeys(remarks)
    if directions is None:
        return _as_dims(np.concatenate(frames), dims, [])
    return _as_dims(_along_patient_axes(np.concatenate(frames), directions), dims, remarks)


def _rescaling_of(dataset: Any) -> Any:
    """Find the part of a file that has its slope and intercept. An enhanced one keeps them with its frames."""
    for groups in (dataset.get(f"{kind}FunctionalGroupsSequence") or () for kind in ("Shared", "PerFrame")):
        if found := [each for group in groups for each in group.get("PixelValueTransformationSequence") or ()]:
            if len({(each.RescaleSlope, each.RescaleIntercept) for each in found}) > 1:
                raise BadImageError("rescales each frame differently, which is not read (convert it to NIfTI)")
            return found[0]
    return dataset


def _in_order(slices: list[Any], remarks: list[str]) -> tuple[list[Any], np.ndarray | None]:
    """Sort slices along their normal, and give the directions of the stack's three axes if they are known."""
    directions = None
    if all(each.get("ImagePositionPatient") and each.get("ImageOrientationPatient") for each in slices):
        along_row, along_column = np.array(slices[0].ImageOrientationPatient, float).reshape(2, 3)
        directions = np.stack([np.cross(along_row, along_column), along_column, along_row])
        places = np.array([each.ImagePositionPatient for each in slices], float) @ directions[0]
    else:
        remarks.append("the slices have no positions, and are sorted by their instance numbers")
        places = np.array([each.InstanceNumber for each in slices], float)
    if (gaps := np.diff(np.sort(places))).min() < 1e-4:
        raise BadImageError("holds several slices at one position")
    remarks += ["the slices are unevenly spaced, so some may be missing"] * bool(gaps.max() > 1.5 * gaps.min())
    return [slices[place] for place in np.argsort(places)], directions


def _along_patient_axes(volume: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Lay a volume out as axial DICOM slices are: upwards, then backwards, then to the left.

    `directions` has a row for each of its axes, in DICOM's coordinates.
    """
    from scipy.optimize import linear_sum_assignment

    cosines = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    axes = linear_sum_assignment(np.abs(cosines.T[::-1]), maximize=True)[1]
    backwards = [axis for axis, world in zip(axes, (2, 1, 0), strict=True) if cosines[axis, world] < 0]
    return np.flip(volume, tuple(backwards)).transpose(*axes, 3)


def _as_dims(volume: np.ndarray, dims: int | None, remarks: list[str]) -> np.ndarray:
    """Give a single slice as an image. With `dims` of two, the slices of a volume become channels."""
    if dims != 3 and 1 in volume.shape[:3]:
        return volume.squeeze(volume.shape.index(1))
    remarks.append(_SPACING_REMARK)
    return np.moveaxis(volume, 0, 2).reshape(*volume.shape[1:3], -1) if dims == 2 else volume
