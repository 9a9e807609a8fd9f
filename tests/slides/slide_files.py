"""Writers of synthetic slide files with the layouts of real scanners and converters."""

import io
import struct

import cv2
import imagecodecs
import numpy as np
import tifffile
import zarr
from PIL import Image, ImageCms

import wsi
from wsi.io.cohort import find_slides
from wsi.phantoms.prostate import generate_prostate_phantom

TISSUE = generate_prostate_phantom("3", (560, 640), 2)
FIELD = np.pad(TISSUE, [(90, 113), (150, 111), (0, 0)], constant_values=243)
"""763 x 901 pixels, which is not a multiple of any tile size."""
SECOND_FIELD = generate_prostate_phantom("4", (400, 520), 3)
LABEL = np.random.default_rng(0).integers(0, 256, (20, 15, 3), "u1").repeat(8, 0).repeat(8, 1)
APERIO = "Aperio Image Library v12.0.15\r\n901x763 (128x128) RGB"
WHOLE_SLIDE_UID = "1.2.840.10008.5.1.4.1.1.77.1.6"
CZI_JPEG_XR, CZI_ZSTD = 4, 5
TILED = {"tile": (128, 128), "compression": "zlib", "compressionargs": {"level": 1}}


def read_pixels(path):
    return wsi.open_slide(path).plane().read()


def find_slide_paths(inputs, root):
    return [entry.url.removeprefix(f"{root}/") for entry in find_slides(inputs)]


def downsample_image(rgb, factor):
    height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
    cropped_rgb = rgb[: height * factor, : width * factor]
    return cv2.resize(cropped_rgb, (width, height), interpolation=cv2.INTER_AREA)


def pad_image(rgb, shape, value=243):
    canvas = np.full((*shape, *rgb.shape[2:]), value, rgb.dtype)
    canvas[: len(rgb), : rgb.shape[1]] = rgb[: shape[0], : shape[1]]
    return canvas


def pad_to_tiles(rgb, tile_px):
    return pad_image(rgb, [-(-length // tile_px) * tile_px for length in rgb.shape[:2]])


def iterate_tiles(rgb, tile_px=128):
    rgb = pad_to_tiles(rgb, tile_px)
    for y in range(0, rgb.shape[0], tile_px):
        for x in range(0, rgb.shape[1], tile_px):
            yield np.ascontiguousarray(rgb[y : y + tile_px, x : x + tile_px])


def to_ycbcr(rgb):
    return np.ascontiguousarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])


def make_resolution_options(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}


def write_pages(path, *pages, **file_options):
    """Write a TIFF in which each of `pages` is a (pixels, tifffile options) pair."""
    with tifffile.TiffWriter(path, ome=False, **file_options) as tiff:
        for pixels, options in pages:
            tiff.write(pixels, **{"metadata": None, **TILED, **options})
    return path


def write_pyramid(path, *levels, **first_page_options):
    reduced_pages = [(level, {"subfiletype": 1}) for level in levels[1:]]
    return write_pages(
        path, (levels[0], make_resolution_options(0.5) | first_page_options), *reduced_pages
    )


def write_svs(path, fields=b"|MPP = 0.5", planes=1, rgb=FIELD):
    first_page_options = {"description": APERIO.encode() + fields}
    return write_pages(
        path,
        (rgb, first_page_options),
        (downsample_image(rgb, 8), first_page_options | {"tile": None}),
        *[(rgb, first_page_options)] * (planes - 1),
        *[
            (downsample_image(rgb, factor), {"description": APERIO})
            for factor in (2, 4)
            for _ in range(planes)
        ],
        (LABEL, {"description": "Aperio\nlabel 120x160", "tile": None, "subfiletype": 1}),
    )


def write_ome(path, *images):
    """Write an OME-TIFF in which each of `images` is a (name, RGB pixels, mpp) tuple."""
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, rgb, mpp in images:
            pixel_size = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(rgb, photometric="rgb", metadata={"Name": name, **pixel_size}, **TILED)
    return path


def make_ome_xml(children="", root_attributes="", shape=FIELD.shape, **pixels):
    sizes = {"SizeY": shape[0], "SizeX": shape[1], "SizeC": 3, "SizeZ": 1, "SizeT": 1}
    pixels = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, **sizes, **pixels}
    attributes = " ".join(f'{name}="{value}"' for name, value in pixels.items())
    return (
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {root_attributes}>'
        f'<Image ID="I"><Pixels DimensionOrder="XYCZT" Type="uint8" {attributes}>{children}'
        "</Pixels></Image></OME>"
    )


def make_philips_xml(factors, mpp=0.5):
    def format_spacing(size_um):
        return (
            f'<Attribute Name="DICOM_PIXEL_SPACING">"{size_um / 1e3}" "{size_um / 1e3}"</Attribute>'
        )

    level_elements = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{format_spacing(mpp * factor)}'
        "</DataObject>"
        for factor in factors
    )
    return (
        '<DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES"><Array>'
        '<DataObject ObjectType="DPScannedImage"><Attribute Name="PIM_DP_IMAGE_TYPE">WSI'
        f"</Attribute>{format_spacing(mpp)}"
        '<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE">'
        f"<Array>{level_elements}</Array></Attribute></DataObject></Array></Attribute></DataObject>"
    )


def make_qptiff_options(image_type):
    tag = "PerkinElmer-QPI-ImageDescription"
    text = f"<{tag}><ImageType>{image_type}</ImageType></{tag}>"
    return {"software": "PerkinElmer-QPI", "description": text}


def drop_tiles(path, page_index, tile_indices):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("TileOffsets", "TileByteCounts"):
            tag = tiff.pages[page_index].tags[name]
            tag.overwrite([0 if i in tile_indices else value for i, value in enumerate(tag.value)])
    return path


def write_scn(path, left, top, planes=1):
    """Write a Leica SCN with FIELD at 0.5 µm per pixel, at (`left`, `top`) on a larger canvas."""
    canvas = f'sizeX="{2048 * 500}" sizeY="{1536 * 500}"'
    pages = [downsample_image(SECOND_FIELD, 2), FIELD, downsample_image(FIELD, 4)]

    def format_image(view, page_indices):
        sizes = [
            f'sizeX="{pages[index].shape[1]}" sizeY="{pages[index].shape[0]}"'
            for index in page_indices
        ]
        levels = "".join(
            f'<dimension {size} r="{level}" z="{z}" ifd="{page_indices[level]}"/>'
            for level, size in enumerate(sizes)
            for z in range(planes)
        )
        return (
            '<image name="i"><creationDate>2020</creationDate><device model="m" version="1"/>'
            f"<pixels {sizes[0]}>{levels}</pixels><view {view}/><scanSettings><objectiveSettings>"
            "<objective>20</objective></objectiveSettings><illuminationSettings>"
            "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield"
            "</illuminationSource></illuminationSettings></scanSettings></image>"
        )

    macro = format_image(f'{canvas} offsetX="0" offsetY="0"', [0])
    size = f'sizeX="{901 * 500}" sizeY="{763 * 500}"'
    scan = format_image(f'{size} offsetX="{left * 500}" offsetY="{top * 500}"', [1, 2])
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f"<collection {canvas}>{macro}{scan}</collection></scn>"
    )
    options = [{"description": xml}, make_resolution_options(0.5), {}]
    return write_pages(path, *zip(pages, options, strict=True), bigtiff=True)


def write_dicom(
    directory, planes=1, rgb=FIELD, series=77, name="{}.dcm", sop_class=WHOLE_SLIDE_UID
):
    """Write DICOM levels whose sizes are padded to whole frames, as Philips does."""

    def encode_elements(*elements):
        data = b""
        for tag, vr, value in elements:
            if vr in ("US", "UL"):
                value = value.to_bytes(2 if vr == "US" else 4, "little")
            elif vr == "SQ":
                value = b"\xfe\xff\x00\xe0" + struct.pack("<I", len(value)) + value
            elif vr != "OB":
                value = value.encode() + (b"\0" if vr == "UI" else b" ") * (len(value) % 2)
            length = struct.pack("<xxI" if vr in ("SQ", "OB") else "<H", len(value))
            data += struct.pack("<HH2s", *divmod(tag, 2**16), vr.encode()) + length + value
        return data

    directory.mkdir(parents=True, exist_ok=True)
    for factor in (1, 2, 4):
        level = pad_to_tiles(downsample_image(rgb, factor), 320)
        frames = [tile.tobytes() for tile in iterate_tiles(level, 320)]
        file_meta = encode_elements(
            (0x20002, "UI", sop_class), (0x20010, "UI", "1.2.840.10008.1.2.1")
        )
        spacing = encode_elements((0x280030, "DS", f"{factor / 2000}\\{factor / 2000}"))
        body = encode_elements(
            (0x80008, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
            (0x80016, "UI", sop_class),
            (0x80018, "UI", f"2.25.{series}.{factor}"),
            (0x20000E, "UI", f"2.25.{series}"),
            (0x209311, "CS", "TILED_FULL"),
            (0x280002, "US", 3),
            (0x280004, "CS", "RGB"),
            (0x280006, "US", 0),
            (0x280008, "IS", str(len(frames))),
            *((0x280000 + tag, "US", 320) for tag in (0x10, 0x11)),
            *((0x280100 + tag, "US", value) for tag, value in enumerate((8, 8, 7, 0))),
            (0x480006, "UL", level.shape[1]),
            (0x480007, "UL", level.shape[0]),
            (0x480303, "UL", planes),
            (0x52009229, "SQ", encode_elements((0x289110, "SQ", spacing))),
            (0x7FE00010, "OB", b"".join(frames)),
        )
        preamble = bytes(128) + b"DICM" + encode_elements((0x20000, "UL", len(file_meta)))
        (directory / name.format(factor)).write_bytes(preamble + file_meta + body)
    return directory


def make_czi_subblock(rgb, top=0, left=0, downsample=1, compression=0, **indices):
    """Return (pixel type, compression, dimensions, data). `indices` are the other dimensions."""
    height, width = rgb.shape[:2]
    dimensions = {"X": (left, width * downsample, width), "Y": (top, height * downsample, height)}
    dimensions |= {name: (index, 1, 1) for name, index in ({"C": 0, "S": 0} | indices).items()}
    data = np.atleast_3d(rgb)[..., ::-1].tobytes()
    if compression == CZI_JPEG_XR:
        data = imagecodecs.jpegxr_encode(np.ascontiguousarray(rgb), level=1.0)
    elif compression == CZI_ZSTD:
        data = imagecodecs.zstd_encode(data)
    pixel_type = (3 if rgb.ndim == 3 else 0) + (rgb.itemsize == 2)
    return pixel_type, compression, dimensions, data


def write_czi(path, *subblocks, bit_count=8, file_part=0):
    """Write `subblocks` from `make_czi_subblock` as a CZI at 0.5 µm per pixel."""

    def pack_segment(name, body):
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    entries, blocks, start = b"", b"", 32 + 512
    for pixel_type, compression, dimensions, data in subblocks:
        fields = pixel_type, start + len(blocks), file_part, compression, len(dimensions)
        entry = struct.pack("<2siqii6xi", b"DV", *fields)
        for name, (first, size, stored_size) in dimensions.items():
            entry += struct.pack("<4siifi", name.encode(), first, size, 0, stored_size)
        block_header = (struct.pack("<iiq", 0, 0, len(data)) + entry).ljust(256, b"\0")
        blocks += pack_segment(b"ZISRAWSUBBLOCK", block_header + data)
        entries += entry
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(subblocks)) + entries)
    width, height, scene_count = (
        max(sum(dimensions[name][:2]) for _, _, dimensions, _ in subblocks) for name in "XYS"
    )
    sizes = "".join(f'<Distance Id="{axis}"><Value>5E-07</Value></Distance>' for axis in "XY")
    xml = (
        f"<ImageDocument><Metadata><Information><Image><SizeX>{width}</SizeX><SizeY>{height}"
        f"</SizeY><SizeS>{scene_count}</SizeS><ComponentBitCount>{bit_count}</ComponentBitCount>"
        f"</Image></Information><Scaling><Items>{sizes}"
        "</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata = pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    positions = start + len(blocks), start + len(blocks) + len(directory)
    attachment_position = positions[1] + len(metadata)
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, *positions, 0, attachment_position).ljust(
        512, b"\0"
    )
    metadata += pack_segment(b"ZISRAWATTDIR", bytes(256))
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + blocks + directory + metadata)
    return path


def write_zarr(path, *images, version="0.4", levels=(1, 2, 4), chunk=128):
    """Write the bioformats2raw layout. Each of `images` is a (name, RGB pixels, mpp) tuple."""
    root = zarr.open_group(path, mode="w", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for index, (name, rgb, mpp) in enumerate(images):
        group = root.create_group(str(index))
        multiscale = {"version": version, "name": name, "datasets": []}
        for level, factor in enumerate(levels):
            planes = np.moveaxis(downsample_image(rgb, factor), 2, 0)[None, :, None]
            layout = {"chunks": (1, 1, 1, chunk, chunk), "compressors": None}
            group.create_array(str(level), data=planes, fill_value=0, **layout)
            scale = {"type": "scale", "scale": [1, 1, 1, *[factor * (mpp or 1)] * 2]}
            transformations = {"coordinateTransformations": [scale]} if version >= "0.4" else {}
            multiscale["datasets"].append({"path": str(level), **transformations})
        unit = {"unit": "micrometer"} if mpp else {}
        if version >= "0.3":
            axes = [{"name": axis, **(unit if axis in "yx" else {})} for axis in "tczyx"]
            multiscale["axes"] = list("tczyx") if version == "0.3" else axes
        group.attrs["multiscales"] = [multiscale]
    return path


# Adobe RGB's primaries in XYZ at D50: a gamut wider than sRGB's.
WIDE_PRIMARIES = [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)]


def make_icc_profile(gamma, primaries=WIDE_PRIMARIES):
    """Return an ICC version 2 matrix profile with `gamma` and `primaries`."""

    def pack_xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(value * 2**16) for value in values))

    white = pack_xyz((0.9642, 1.0, 0.8249))
    tags = {b"wtpt": white}
    for name, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[name + b"XYZ"] = pack_xyz(primary)
        tags[name + b"TRC"] = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256))
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(data), len(content))
        data += content
    header = struct.pack(">I4xI12s12x4s28x", start + len(data), 2 << 24, b"scnrRGB XYZ ", b"acsp")
    return (header + white[8:]).ljust(128, b"\0") + table + data


def convert_to_profile(rgb, profile):
    """Convert the sRGB pixels `rgb` to the values that a scanner with `profile` stores."""
    srgb, scanner = ImageCms.createProfile("sRGB"), io.BytesIO(profile)
    return np.asarray(ImageCms.profileToProfile(Image.fromarray(rgb), srgb, scanner))
