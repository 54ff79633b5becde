"""Folders of images as people have them."""

import struct
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import faltung as ft
from faltung.data import DataLoader, ImageFolder, open_image
from faltung.data import transforms as T
from support import assert_equal

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = np.repeat(RGB[..., :1], 3, 2)


def make_folder(root, *names):
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB).save(path, "PNG")
    return root


def with_palette(pixels):
    """Each pixel gets an entry of its own. `quantize` may round even a few colours."""
    image = Image.fromarray(np.arange(pixels.size // 3, dtype=np.uint8).reshape(pixels.shape[:2]))
    image.putpalette(pixels.tobytes())
    return image


def listing(folder):
    return [(Path(p).relative_to(folder.root).as_posix(), target) for p, target in folder.samples]


def test_finds_images_in_order_and_skips_the_clutter(tmp_path):
    images = ["cat/a.JPG", "cat/b.jpeg", "cat/2019/a.PNG", "dog/x y.Tiff"]
    clutter = ["cat/._a.JPG", "cat/.DS_Store", "cat/Thumbs.db", "cat/.thumbnails/a.png", "top.png"]
    clutter += [".ipynb_checkpoints/a.png", "__MACOSX/cat/a.JPG", "dog/@eaDir/x.jpg", "dog/a.txt"]
    folder = ImageFolder(make_folder(tmp_path, *images, *clutter), target_transform=str)
    assert (folder.classes, folder.class_to_idx) == (["cat", "dog"], {"cat": 0, "dog": 1})
    assert listing(folder) == list(zip(images, [0, 0, 0, 1], strict=True))
    assert (len(folder), folder.targets, folder[3][1]) == (4, [0, 0, 0, 1], "1")
    assert_equal(np.asarray(folder[0][0]), RGB)


def test_a_root_inside_a_hidden_folder(tmp_path):
    assert len(ImageFolder(make_folder(tmp_path / ".cache", "cat/a.png"))) == 1


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accents_give_the_same_classes_however_they_are_stored(tmp_path, form):
    names = [unicodedata.normalize(form, n) for n in ("éclair/ü.png", "flan/a.png", "猫/ß.png")]
    folder = ImageFolder(make_folder(tmp_path, *names))
    assert folder.classes == ["flan", "éclair", "猫"]
    assert [target for _, target in folder] == [0, 1, 2]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    make_folder(tmp_path, "set/cat/a.png", "elsewhere/b.png")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/again").symlink_to(tmp_path / "set/cat")
    (tmp_path / "set/cat/up").symlink_to(tmp_path / "set")
    assert listing(ImageFolder(tmp_path / "set")) == [("cat/a.png", 0), ("dog/b.png", 1)]


def test_empty_folders(tmp_path):
    with pytest.raises(FileNotFoundError, match="a folder for each class"):
        ImageFolder(make_folder(tmp_path, "flat.png"))
    make_folder(tmp_path, "ant/notes.txt", "bee/a.png")
    with pytest.raises(FileNotFoundError, match="no images in ant"):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, allow_empty=True).targets == [1]


def test_own_loader_and_filter(tmp_path):
    make_folder(tmp_path, "a/1.npy", "a/2.png")
    folder = ImageFolder(tmp_path, loader=Path, is_valid_file=lambda path: path.endswith("npy"))
    assert list(folder) == [(tmp_path / "a/1.npy", 0)]


def test_photos_that_pillow_cannot_read_are_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match=r"\.heic"):
        assert len(ImageFolder(make_folder(tmp_path, "a/1.HEIC", "a/2.png"))) == 1


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("bits.png", Image.fromarray(GREY[..., 0] > 99), (GREY > 99) * 255),
        ("palette.png", with_palette(RGB), RGB),
        ("palette.gif", with_palette(RGB), RGB),
        ("alpha.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("deep.png", Image.fromarray(GREY[..., 0] * np.uint16(257)), GREY),
        ("deep.pgm", Image.fromarray(GREY[..., 0] * np.uint16(257)), GREY),
        ("deep.tif", Image.fromarray((GREY[..., 0] * np.uint16(257)).astype(">u2")), GREY),
        ("float.tif", Image.fromarray(GREY[..., 0] / np.float32(255)), GREY),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_the_same_picture(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert_equal(np.asarray(open_image(tmp_path / name)), expected)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    pixel = open_image(tmp_path / "a.jpg").getpixel((4, 4))
    assert pixel == pytest.approx((200, 30, 90), abs=2)


def test_transparent_pixels_are_white_whatever_they_hide(tmp_path):
    pixels = np.array([[[9, 9, 9, 255], [0, 70, 0, 0], [0, 0, 0, 102]]], np.uint8)
    Image.fromarray(pixels).save(tmp_path / "alpha.png")
    palette = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    palette.putpalette(pixels[..., :3].tobytes())
    palette.save(tmp_path / "palette.png", transparency=bytes([255, 0, 102]))
    for name in ("alpha.png", "palette.png"):
        assert_equal(np.asarray(open_image(tmp_path / name)), [[[9] * 3, [255] * 3, [153] * 3]])


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    upright = np.kron(GREY[:2, :3], np.ones((8, 8, 1), np.uint8))  # blocks survive JPEG
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(np.rot90(upright, turns)).save(path, exif=exif, lossless=True)
    np.testing.assert_allclose(np.asarray(open_image(path), int), upright, atol=2)


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_an_odd_tag_blocks_neither_the_picture_nor_its_rotation(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    for tag in 271, 282, 296, 34665, 34853:
        for kind in range(1, 13):
            for value in struct.pack("<ii", -1, 0), b"":
                tags = struct.pack("<HHIIHHII", 274, 3, 1, 6, tag, kind, 1, 38)
                exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4) + value
                Image.new("RGB", (4, 2)).save(path, exif=exif)
                image = open_image(path)
                assert image.size == (2, 4)
                assert not image.info.get("exif") or 274 not in image.getexif()
    Image.new("RGB", (4, 2)).save(path, exif=b"Exif\0\0nonsense")
    assert open_image(path).size == (4, 2)


def test_a_resolution_that_is_cut_short_does_not_lift_the_limit_on_pixels(tmp_path, monkeypatch):
    tags = struct.pack("<HHIIHHII", 282, 5, 1, 38, 296, 3, 1, 2)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.new("RGB", (4, 2)).save(tmp_path / "a.jpg", exif=exif)
    assert open_image(tmp_path / "a.jpg").size == (4, 2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5)
    with pytest.warns(Image.DecompressionBombWarning):
        assert open_image(tmp_path / "a.jpg").size == (4, 2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3)
    with pytest.raises(ValueError, match=r"cannot read the image.*exceeds limit"):
        open_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("dtype", "white", "photometric"),
    [
        *((code, 1, way) for code in ("<f4", ">f4") for way in ("minisblack", "miniswhite")),
        ("u1", 255, "miniswhite"),
        ("<u2", 2**16 - 1, "miniswhite"),
        (">u2", 2**16 - 1, "minisblack"),
        ("<u4", 2**32 - 1, "minisblack"),
        (">i4", 2**31 - 1, "minisblack"),
        ("<f4", 255, "minisblack"),
    ],
)
def test_tiffs_of_any_depth_and_direction(tmp_path, dtype, white, photometric, compression):
    levels = np.array([[0, 51, 153, 255]])
    stored = (255 - levels if photometric == "miniswhite" else levels) * white / 255
    options = {"photometric": photometric, "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", stored.astype(dtype), **options)
    assert_equal(np.asarray(open_image(tmp_path / "a.tif"))[..., 0], levels)


def test_white_in_a_12_bit_tiff(tmp_path):
    tags = [(256, 2), (257, 1), (258, 12), (262, 1), (273, 8), (279, 3)]
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags)
    pixels = bytes.fromhex("fff33300")
    (tmp_path / "a.tif").write_bytes(b"II*\0\x0c\0\0\0" + pixels + b"\6\0" + table + bytes(4))
    assert_equal(np.asarray(open_image(tmp_path / "a.tif"))[..., 0], [[255, 51]])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-100, 0, 400], [0, 51, 255]),
        ([0.25, 1.25], [51, 255]),
        ([20, 100], [20, 100]),
        ([np.nan, 0.2, np.inf, -np.inf], [0, 51, 255, 0]),
    ],
)
def test_floats_beyond_black_and_white_widen_the_range(tmp_path, values, expected):
    Image.fromarray(np.float32([values])).save(tmp_path / "depth.tif")
    assert_equal(np.asarray(open_image(tmp_path / "depth.tif"))[0, :, 0], expected)


def test_a_dark_16_bit_picture_stays_dark_and_its_transparent_level_is_white(tmp_path):
    image = Image.fromarray(np.uint16([[0, 200, 7]]))
    image.save(tmp_path / "a.pgm")
    image.save(tmp_path / "a.png", transparency=7)
    assert_equal(np.asarray(open_image(tmp_path / "a.pgm"))[0, :, 0], [0, 1, 0])
    assert_equal(np.asarray(open_image(tmp_path / "a.png"))[0, :, 0], [0, 1, 255])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kept", [0, 10, 90])
def test_a_broken_image_is_named(tmp_path, kept, workers):
    broken = make_folder(tmp_path, "a/good.png", "a/çut.png") / "a/çut.png"
    broken.write_bytes(broken.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cannot read the image .*çut\.png"):
        list(DataLoader(ImageFolder(tmp_path, T.ToTensor()), num_workers=workers))


def test_an_image_that_a_transform_refuses_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)larger than the image.*small\.png"):
        ImageFolder(make_folder(tmp_path, "a/small.png"), T.RandomCrop(20))[0]


def test_a_missing_pillow_is_named(tmp_path, monkeypatch):
    make_folder(tmp_path, "a/1.png")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match="pip install 'pillow"):
        ImageFolder(tmp_path)
    assert T.ToTensor()(RGB).shape == (3, 6, 8)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, None), (1, "spawn")])
def test_augmentation_repeats_with_the_seed_and_varies_otherwise(tmp_path, workers, context):
    augment = [T.RandomResizedCrop(5), T.RandomHorizontalFlip(), T.ColorJitter(0.5, 0.5)]
    make_folder(tmp_path, *(f"a/{n}.png" for n in range(4)))
    folder = ImageFolder(tmp_path, T.Compose([*augment, T.ToTensor()]))
    loader = DataLoader(
        folder, 2, num_workers=workers, multiprocessing_context=context, shuffle=True
    )

    def epoch():
        return [image.numpy().tobytes() for images, _ in loader for image in images]

    ft.manual_seed(3)
    first, second = epoch(), epoch()
    assert len({*first, *second}) == 8
    ft.manual_seed(3)
    assert epoch() == first


def test_a_pointer_to_large_file_storage_is_called_that(tmp_path):
    (path := tmp_path / "cat.jpg").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"cat\.jpg: it is a Git LFS pointer"):
        open_image(path)
