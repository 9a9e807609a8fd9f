"""Annotation formats, and the selection of regions by class."""

import gzip
import json
import zipfile

import numpy as np
import pytest
import shapely
import tifffile
from shapely import box

import wsi
from tests.helpers import write_regions
from tests.servers import SignedUrlHandler, serve_directory
from tests.slides.slide_files import write_scn
from wsi import limits, storage
from wsi.io.annotations.annotation_files import read_annotations
from wsi.io.annotations.class_names import is_misspelling
from wsi.io.annotations.regions import read_regions
from wsi.io.cores import read_cores

LEFT, RIGHT = box(0, 0, 300, 600), box(300, 0, 600, 600)


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("regions") / "a.tif"
    tifffile.imwrite(path, np.zeros((600, 600, 3), np.uint8))
    return wsi.open_slide(path, source_mpp=0.5)


def read_class_areas(path, slide, include=(), exclude=()):
    regions = read_regions(str(path), slide, include, exclude)
    return {name: round(shape.area) for name, shape in regions.classes.items()}, regions.warnings


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_compressed_geojson_equals_uncompressed(tmp_path, slide, monkeypatch):
    content = write_regions(tmp_path / "a.geojson", ("Tumor", LEFT)).read_bytes() + b" " * 5000
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(content))
    write_zip(tmp_path / "a.ZIP", {"a.geojson": content, "__MACOSX/._a.geojson": b"\0"})
    for name in ("a.geojson.gz", "a.ZIP"):
        assert read_class_areas(tmp_path / name, slide) == ({"Tumor": 180_000}, [])
    with pytest.raises(wsi.SlideError, match="contains 2 GeoJSON or XML files"):
        read_class_areas(
            write_zip(tmp_path / "two.zip", {"a.geojson": content, "b.geojson": content}), slide
        )
    monkeypatch.setattr(limits, "REGION_FILE_BYTES", 2000)
    for name in ("a.geojson.gz", "a.ZIP"):
        with pytest.raises(wsi.SlideError, match="decompressed size exceeds the limit"):
            read_class_areas(tmp_path / name, slide)


def test_class_names_are_case_insensitive(tmp_path, slide):
    path = write_regions(tmp_path / "a.geojson", ("Tumor", LEFT), ("tumor", RIGHT))
    assert read_class_areas(path, slide) == ({"Tumor": 360_000}, [])


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (["tumor"], [], {"Tumor": 360_000}),
        (["Tumor:positive"], [], {"Tumor: Positive": 180_000}),
        (["Tumor"], ["Tumor: Positive"], {"Tumor": 180_000}),
        (["Tumor"], ["Necrosis"], {"Tumor": 350_000}),
        ([], ["Necrosis", "Tumor bed"], {"Tumor": 170_000, "Tumor: Positive": 150_000}),
    ],
)
def test_parent_class_selects_derived_classes(tmp_path, slide, include, exclude, expected):
    path = write_regions(
        tmp_path / "a.geojson",
        ("Tumor", LEFT),
        ("Tumor: Positive", RIGHT),
        ("Necrosis: Old", box(0, 0, 100, 100)),
        ("Tumor bed", box(300, 0, 600, 100)),
    )
    assert read_class_areas(path, slide, include, exclude) == (expected, [])


def test_misspelled_class_raises_and_absent_class_warns(tmp_path, slide):
    path = write_regions(tmp_path / "a.geojson", ("Tumor", LEFT), ("Stroma: Loose", RIGHT))
    for include, exclude in ((["Tumor", "Stromaa"], []), (["Tumor"], ["Stromaa"])):
        with pytest.raises(wsi.SlideError, match=r"a.geojson: .*'Stromaa', but it has 'Stroma'"):
            read_class_areas(path, slide, include, exclude)
    for include, exclude in ((["Tumor", "Tumour"], []), (["Tumor"], ["Necrosis"])):
        area_by_class, (warning,) = read_class_areas(path, slide, include, exclude)
        assert area_by_class == {"Tumor": 180_000}
        assert repr([*include, *exclude][1]) in warning


def test_similar_class_names_produce_warning(tmp_path, slide):
    path = write_regions(tmp_path / "a.geojson", ("Tumor", LEFT), ("Tumour", RIGHT))
    assert "'Tumour'" in read_class_areas(path, slide, ["Tumor"])[1][0]


def test_misspelling_detection_excludes_class_series():
    misspellings = (
        "Tumor/Tumour,Tmuor/Tumor,Necrossis/necrosis,Gleason 3/Gleason_3,Gleson4/Gleason4"
    )
    series = (
        "Gleason3/Gleason4,Grade II/Grade III,Zone A/Zone B,CD8+/CD8-,DCIS/LCIS,Tumor/Stroma,"
        "Invasive/Non-invasive,Low grade dysplasia/High grade dysplasia,Tumor: 1+/Tumor: 2+"
    )
    for pairs, expected in ((misspellings, True), (series, False)):
        for pair in pairs.split(","):
            assert is_misspelling(*pair.split("/")) == expected, pair


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (box(40, 40, 2200, 2200), "93% of the region 'Tumor' lies off the slide"),
        (box(0, 0, 2400, 2400), "another scale"),
        (box(0.1, 0.1, 0.9, 0.9), "units of 0 to 1"),
        (box(2, 2, 18, 18), "too small"),
    ],
)
def test_wrong_coordinate_scale_raises_slide_error(tmp_path, slide, shape, message):
    with pytest.raises(wsi.SlideError, match=message):
        read_class_areas(write_regions(tmp_path / "a.geojson", ("Tumor", shape)), slide)


def test_scale_check_accepts_edge_overlap_and_one_small_class(tmp_path, slide):
    shapes = ("Tumor", box(-50, -50, 650, 650)), ("Nerve", box(2, 2, 18, 18))
    area_by_class, _ = read_class_areas(write_regions(tmp_path / "a.geojson", *shapes), slide)
    assert area_by_class == {"Nerve": 256, "Tumor": 360_000}


def write_asap_xml(path, *annotations, groups=""):
    """Write (group, name, type, shape) tuples with shuffled vertices and decimal commas."""
    text = ""
    for group, name, shape_type, shape in annotations:
        corners = [
            f'<Coordinate Order="{i}" X="{x:.2f}" Y="{y:.2f}"/>'.replace(".", ",")
            for i, (x, y) in enumerate(shapely.get_coordinates(shape)[:4])
        ]
        text += (
            f'<Annotation Name="{name}" Type="{shape_type}" PartOfGroup="{group}"><Coordinates>'
            f"{''.join(corners[::2] + corners[1::2])}</Coordinates></Annotation>"
        )
    path.write_text(
        f'<?xml version="1.0"?><ASAP_Annotations><Annotations>{text}</Annotations>'
        f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP_Annotations>"
    )
    return path


@pytest.mark.parametrize(
    ("groups", "name"),
    [
        (("_0", "_1", "_2"), "Tumor"),
        (("Tumor", "Tumor", "Exclusion"), "Tumor"),
        (("metastases", "metastases", "normal"), "metastases"),
    ],
)
def test_camelyon_exclusions_are_subtracted(tmp_path, slide, groups, name):
    shapes = LEFT, RIGHT, box(100, 100, 200.5, 200)
    annotations = [
        (group, "_7", "Polygon", shape) for group, shape in zip(groups, shapes, strict=True)
    ]
    path = write_asap_xml(tmp_path / "a.xml", *annotations)
    assert (
        read_class_areas(path, slide)
        == read_class_areas(path, slide, [name], groups[2:])
        == ({name: 349_950}, [])
    )


def test_asap_groups_and_names_are_classes(tmp_path, slide):
    path = write_asap_xml(
        tmp_path / "a.xml",
        ("Solid", "Annotation 0", "Rectangle", LEFT),
        ("normal", "Annotation 1", "Spline", RIGHT),
        ("None", "Nerve", "Polygon", box(0, 0, 100, 100)),
        ("None", "Annotation 3", "Polygon", box(0, 0, 100, 200)),
        ("Mitoses", "Annotation 4", "PointSet", RIGHT),
        groups='<Group Name="Solid" PartOfGroup="Tumor"/><Group Name="Tumor" PartOfGroup="None"/>',
    )
    expected = {"Nerve": 10_000, "Solid": 180_000, "Unclassified": 20_000, "normal": 180_000}
    assert read_class_areas(path, slide) == (expected, [])
    assert read_class_areas(path, slide, ["Tumor"]) == ({"Tumor": 180_000}, [])


def format_region(shape_type, *points, text="", negative=0):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    return (
        f'<Region Type="{shape_type}" Text="{text}" NegativeROA="{negative}"><Attributes/>'
        f"<Vertices>{vertices}</Vertices></Region>"
    )


def test_imagescope_parses_layers_shapes_and_negative_regions(tmp_path, slide):
    layers = {
        "Tumor": format_region(1, (0, 0), (300, 0), (300, 600), (0, 600), text="first focus")
        + format_region(0, (50, 50), (250, 50), (250, 250), (50, 250), negative=1)
        + format_region(1, (100, 100), ("150,5", 200))
        + format_region(4, (400, 0), (600, 600)),
        "": format_region(2, (250, 300), (50, 200), text="Stroma"),
    }
    (tmp_path / "a.xml").write_text(
        '<Annotations MicronsPerPixel="0,5">'
        + "".join(
            f'<Annotation Name="{name}"><Regions>{regions}</Regions></Annotation>'
            for name, regions in layers.items()
        )
        + "</Annotations>"
    )
    area_by_class, _ = read_class_areas(tmp_path / "a.xml", slide)
    assert area_by_class == {"Stroma": pytest.approx(np.pi * 100 * 50, rel=1e-3), "Tumor": 145_050}
    assert read_annotations(str(tmp_path / "a.xml"))[-1].geometry.bounds == (50, 200, 250, 300)


TOP_STROKE, RIGHT_STROKE = [(0, 0), (300, 0), (400, 0)], [(400, 400), (400, 200), (400, 2)]
BOTTOM_LEFT_STROKE = [(398, 400), (0, 400), (0, 0)]


@pytest.mark.parametrize(
    ("strokes", "expected"),
    [
        (
            [
                format_region(0, *TOP_STROKE),
                format_region(0, *RIGHT_STROKE),
                format_region(0, *BOTTOM_LEFT_STROKE),
            ],
            400 * 400,
        ),
        (
            [
                format_region(0, *BOTTOM_LEFT_STROKE),
                format_region(0, *TOP_STROKE),
                format_region(0, *RIGHT_STROKE[::-1]),
            ],
            400 * 400,
        ),
        ([format_region(0, *TOP_STROKE), format_region(0, *BOTTOM_LEFT_STROKE)], 398 * 200),
        (
            [
                format_region(0, *TOP_STROKE),
                format_region(0, *RIGHT_STROKE, text="other"),
                format_region(0, *BOTTOM_LEFT_STROKE),
            ],
            398 * 200,
        ),
        ([format_region(0, *BOTTOM_LEFT_STROKE)] * 2, 398 * 200),
    ],
    ids=["reversed", "shuffled", "open_ring", "different_text", "duplicate"],
)
def test_imagescope_joins_connected_strokes(tmp_path, slide, strokes, expected):
    layer = f'<Annotation Name="Tumor">{"".join(strokes)}</Annotation>'
    (tmp_path / "a.xml").write_text(f"<Annotations>{layer}</Annotations>")
    assert read_class_areas(tmp_path / "a.xml", slide)[0] == {"Tumor": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotations/>", "root element is <annotations>"),
        ("<Annotations><Annotation>", "not valid ASAP or ImageScope XML"),
        (
            f"<Annotations><Annotation>{format_region(9, (1, 1))}</Annotation></Annotations>",
            "type '9'",
        ),
        (f"<Annotations>{format_region(0, ('nan', 1))}</Annotations>", "coordinate is not finite"),
    ],
)
def test_invalid_xml_error_names_cause(tmp_path, slide, text, message):
    (tmp_path / "a.xml").write_text(text)
    with pytest.raises(wsi.SlideError, match=message):
        read_class_areas(tmp_path / "a.xml", slide)


def test_asap_coordinates_are_relative_to_canvas(tmp_path):
    slide = wsi.open_slide(write_scn(tmp_path / "a.scn", left=400, top=200))
    path = write_asap_xml(tmp_path / "a.xml", ("Tumor", "A1", "Polygon", box(500, 300, 700, 500)))
    assert read_regions(str(path), slide).extent.bounds == (100, 100, 300, 300)
    assert read_cores(str(path), slide)[["x", "y"]].to_numpy().tolist() == [[200, 200]]
    path = write_regions(tmp_path / "a.geojson", ("Tumor", box(100, 100, 300, 300)))
    assert read_regions(str(path), slide).extent.bounds == (100, 100, 300, 300)


@pytest.mark.parametrize(
    ("attributes", "include", "expected"),
    [
        (['Id="1"', 'Id="3"'], [], {"Layer 1": 10_000, "Layer 3": 40_000}),
        (['Id="1"', 'Id="1"'], [], {"Layer 1": 10_000, "Layer 2": 40_000}),
        (['Id="1"', 'Id="3"'], ["Layer 1"], {"Layer 1": 10_000}),
        (['Id="1"', 'Id="3"'], ["Unclassified"], {"Unclassified": 40_000}),
        (['Id="1"', 'Name="Tumor"'], [], {"Unclassified": 10_000, "Tumor": 40_000}),
        (['Id="1"'], ["Layer 1"], {"Layer 1": 10_000}),
    ],
)
def test_unnamed_imagescope_layers_are_separate_classes(
    tmp_path, slide, attributes, include, expected
):
    layers = "".join(
        f"<Annotation {attribute}>{format_region(1, (0, 0), (side, side))}</Annotation>"
        for attribute, side in zip(attributes, (100, 200), strict=False)
    )
    (tmp_path / "a.xml").write_text(f"<Annotations>{layers}</Annotations>")
    assert read_class_areas(tmp_path / "a.xml", slide, include) == (expected, [])


def test_imagescope_outline_with_rectangle_type_remains_concave(tmp_path, slide):
    outline = format_region(1, (0, 0), (200, 0), (200, 100), (100, 100), (100, 200), (0, 200))
    (tmp_path / "a.xml").write_text(
        f"<Annotations><Annotation>{outline}</Annotation></Annotations>"
    )
    assert read_class_areas(tmp_path / "a.xml", slide) == ({"Unclassified": 30_000}, [])


def create_feature(geometry, object_type="annotation", **properties):
    return {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(geometry) if geometry else {},
        "properties": {"objectType": object_type, **properties},
    }


@pytest.mark.parametrize("children_key", ["childObjects", "children"])
def test_nested_qupath_objects_are_read_once(tmp_path, slide, children_key):
    nucleus = box(12, 12, 16, 16)
    cell = create_feature(box(10, 10, 20, 20), "cell")
    cell["nucleusGeometry"] = shapely.geometry.mapping(nucleus)
    exclusion = create_feature(box(0, 0, 100, 100), classification="Ignore*")
    child = create_feature(LEFT, classification="Tumor", **{children_key: [exclusion, cell]})
    parent = create_feature(LEFT | RIGHT, classification="Tissue", **{children_key: [child]})
    hierarchy = {"root": create_feature(None, "root", **{children_key: [parent]})}
    path = tmp_path / "a.geojson"
    for document in (parent, [parent, child, exclusion, cell], hierarchy):
        path.write_text(json.dumps(document))
        assert read_class_areas(path, slide) == ({"Tissue": 350_000, "Tumor": 170_000}, [])
        annotations = read_annotations(str(path), detections=True)
        assert sorted(item.geometry.area for item in annotations) == [16, 10_000, 180_000, 360_000]


def test_annotation_nested_in_core_is_not_a_core(tmp_path, slide):
    tumor = create_feature(box(10, 10, 50, 50))
    core = create_feature(box(0, 0, 100, 100), "tmaCore", name="A-1", childObjects=[tumor])
    (tmp_path / "a.geojson").write_text(json.dumps([core]))
    cores = read_cores(str(tmp_path / "a.geojson"), slide)
    assert cores[["row", "col", "x", "y"]].to_numpy().tolist() == [[1, 1, 50, 50]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.annotations",
            '<Annotations><Annotation><Regions><Region Type="Polygon"><Vertices><V X="0" Y="0"/>'
            "</Vertices></Region></Regions></Annotation></Annotations>",
            "HALO annotations are not supported",
        ),
        ("a.ndpa", "<annotations><ndpviewstate/></annotations>", "NDP.view annotations are not"),
        ("a.qpdata", "\xac\xed", "file format is not supported"),
    ],
)
def test_unsupported_format_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "latin-1")
    with pytest.raises(wsi.SlideError, match=message):
        read_annotations(str(tmp_path / name))


def test_cores_are_read_from_a_url_with_a_token(tmp_path, slide):
    write_regions(tmp_path / "a.geojson", ("Core", box(100, 100, 300, 300)))
    with serve_directory(tmp_path, SignedUrlHandler) as server:
        url = storage.resolve_location(f"{server.url}/a.geojson?sig=SECRET")
        assert read_cores(url, slide)[["x", "y"]].to_numpy().tolist() == [[200, 200]]


def test_converted_slide_keeps_the_canvas_of_asap_coordinates(tmp_path):
    source = write_scn(tmp_path / "a.scn", left=400, top=200)
    slide = wsi.open_slide(wsi.convert(source, tmp_path / "a.ome.zarr", workers=1))
    path = write_asap_xml(tmp_path / "a.xml", ("Tumor", "A1", "Polygon", box(500, 300, 700, 500)))
    assert read_regions(str(path), slide).extent.bounds == (100, 100, 300, 300)
