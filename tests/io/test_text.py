import numpy as np
import pytest

CLEAN = "x,y,z,intensity\n289814.15,4320978.61,-0.5,1200\n289814.64,4320978.84,170.76,31\n"
XYZ = [[289814.15, 4320978.61, -0.5], [289814.64, 4320978.84, 170.76]]
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")

RESAVED = {
    "clean": CLEAN,
    "upper case": CLEAN.upper(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "   "),
    "comma and space": CLEAN.replace(",", ", "),
    "decimal comma": SEMICOLONS.replace(".", ","),
    "decimal comma, spaces": CLEAN.replace(",", " ").replace(".", ","),
    "thousands": SEMICOLONS.replace(".", ",")
    .replace("4320978", "4.320.978")
    .replace("1200", "1.200"),
    "spaced thousands": SEMICOLONS.replace("4320978", "4\u202f320\u202f978"),
    "quoted thousands": CLEAN.replace("4320978.61", '"4,320,978.61"'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 title": ("Relevé\n" + CLEAN).encode("latin-1"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Survey of x y z on 12 05 2024\n\n" + CLEAN,
    "padded title": "North field,,,\n" + CLEAN,
    "count above": "2\n" + CLEAN,
    "count below": f"{HEADER}\n2\n{BODY}",
    "commented header": f"# made by hand\n//{CLEAN}# end\n",
    "units": "X (m),Y [m],Z (m),Intensity\n" + BODY,
    "row of units": f"{HEADER}\nm,m,m,counts\n{BODY}",
    "survey names": "Easting,Northing,Elevation,Intensity\n" + BODY,
    "repeated header": CLEAN.replace("1200\n", f"1200\n{HEADER}\n"),
    "quotes": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas in rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "excel hint": "sep=;\n" + SEMICOLONS,
    "minus sign": CLEAN.replace("-", "\u2212"),
    "other order": "intensity,z,x,y\n1200,-.5,289814.15,4320978.61\n31,170.76,289814.64,4320978.84",
    "pandas index": f",{HEADER}\n" + "".join(f"{i},{r}\n" for i, r in enumerate(BODY.split())),
}


@pytest.mark.parametrize("change", RESAVED)
def test_resaved_tables_read_the_same(read, change):
    cloud = read("SCAN.CSV", RESAVED[change])
    assert (cloud.xyz.tolist(), cloud.dropped) == (XYZ, 0)
    assert (cloud["intensity"].tolist(), cloud["intensity"].dtype) == ([1200, 31], np.int64)


@pytest.mark.parametrize("delimiter", [" ", ",", ";", "\t"])
def test_seeded_tables_from_numpy(tmp_path, read, delimiter):
    table = np.random.default_rng(0).normal(size=(50, 5)) * [1e7, 1, 1e-7, 1, 1]
    np.savetxt(tmp_path / "table", table, delimiter=delimiter)
    cloud = read("a.txt", (tmp_path / "table").read_bytes())
    np.testing.assert_array_equal(np.c_[cloud.xyz, cloud["column_3"], cloud["column_4"]], table)


@pytest.mark.parametrize("header", ["", "x,y,z\n"])
@pytest.mark.parametrize("hole", ["nan", "NaN", "-inf", "", "NA", "#N/A", "#DIV/0!", "-1.#IND"])
def test_rows_with_holes_are_dropped_and_counted(read, header, hole):
    cloud = read("a.csv", f"{header}{hole},1,1\n1,2,3\n{hole},1,1\n4,5,6\n")
    assert (cloud.xyz.tolist(), cloud.dropped) == ([[1, 2, 3], [4, 5, 6]], 2)


def test_text_and_long_integers_are_kept(read):
    cloud = read("a.csv", f'x,y,z,Note,t\n1,2,3,"oak,\nold",{2**60 + 1}\n4,5,6,12" pipe,7\n')
    assert cloud["note"].tolist() == ["oak,\nold", '12" pipe']
    assert cloud["t"].tolist() == [2**60 + 1, 7]
    assert read("a.csv", f"x,y,z,t\n1,2,3,{2**60 + 1}\n")["t"].tolist() == [2**60 + 1]


def test_pts_with_several_scans(read):
    cloud = read("a.pts", "1\n1 2 3 -9 10 20 30\n2\n4 5 6 -8 11 21 31\n7 8 9 -7 12 22 32\n")
    assert (cloud["intensity"].tolist(), cloud["blue"].tolist()) == ([-9, -8, -7], [30, 31, 32])


@pytest.mark.parametrize("text", ["x y z i\n", "0\n"])
def test_a_table_without_rows(read, text):
    assert read("a.xyz", text).xyz.shape == (0, 3)


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("1,234;2,345;3,456\n", "decimals or thousands", {"decimal": ","}, [1.234, 2.345, 3.456]),
        ("1,234;2,345;3,456\n", "decimals or thousands", {"decimal": "."}, [1234, 2345, 3456]),
        ("1,5;2.345;3\n", "line 1.*decimal mark", {"decimal": ","}, [1.5, 2345, 3]),
        ("lat,lon,h\n1,2,3\n", "does not name x, y and z", {"columns": ["y", "x", "z"]}, [2, 1, 3]),
        ("x,y,z\n9,1,2,3\n", "3 names.*4 values", {"columns": ["id", "x", "y", "z"]}, [1, 2, 3]),
        (
            "1 .5 2.5 3.5\n2 .6 2.6 3.6\n3 .7 2.7 3.7\n",
            "x or a point number",
            {"columns": ["id", "x", "y", "z"]},
            [0.5, 2.5, 3.5],
        ),
    ],
)
def test_ambiguity_is_refused_and_an_option_settles_it(read, text, message, options, first):
    with pytest.raises(ValueError, match=message):
        read("a.txt", text)
    assert read("a.txt", text, **options).xyz[0].tolist() == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5 6\n7 8", "cut off: line 3 has 2 values"),
        ("1 2 3 4\n4 5 6", "cut off: line 2 has 3 values"),
        ("1 2\n4 5 6\n7 8 9\n", "line 1 has 2 values"),
        ("1 2 3\n4 5 6 7\n7 8 9\n", "line 2 has 4 values"),
        ("3\n1 2 3\n4 5 6\n", "cut off: it declares 3 points but holds 2"),
        ("1\n1 2 3\n4 5 6\n", "declares 1 points but holds 2"),
        ("x,y,z\n1,two,3\n4,5,6\n", "line 2: the y value 'two' is not a number"),
        ("x,y,z,i\n1,2,3\n", "4 names.*3 values"),
        ("x,y,z,X\n1,2,3,4\n", "exactly one column named x"),
        ("Just some notes.\n", "has no points"),
        (b"\x00\x01\x02", "not a text file"),
    ],
)
def test_damage_is_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read("a.txt", text)


@pytest.mark.parametrize("cell", ["1O2", "10\x102", "1.2.3", "?", "1\x002"])
@pytest.mark.parametrize("line", [2, 31, 41])
def test_one_bad_cell_names_its_line(read, cell, line):
    rows = [f"{i}.5,2,3,{cell if i == line else 7}" for i in range(2, 42)]
    with pytest.raises(ValueError, match=f"line {line}\\b"):
        read("a.csv", "\n".join(["x,y,z,blue", *rows]))
    if "\0" not in cell:
        with pytest.warns(UserWarning, match=f"line {line}: the code value"):
            assert read("a.csv", "\n".join(["x,y,z,code", *rows]))["code"][line - 2] == cell


def test_three_words_above_three_columns_are_a_title_with_a_warning(read, recwarn):
    text = "Nord Ost Hoehe\n6277500.25 770500.5 3\n6277500.5 770500.25 1\n"
    assert read("a.txt", text, columns=["y", "x", "z"]).xyz[0].tolist() == [770500.5, 6277500.25, 3]
    assert not recwarn
    with pytest.warns(UserWarning, match="line 1, 'Nord Ost Hoehe', is taken as a title"):
        assert read("a.txt", text).xyz[0].tolist() == [6277500.25, 770500.5, 3]


def test_a_bad_first_cell_does_not_make_its_row_a_title(read):
    with pytest.raises(ValueError, match=r"line 1: the x value 'O.5'"):
        read("a.xyz", "O.5 2.5 3.5\n1.5 2.5 3.5\n")


@pytest.mark.filterwarnings("error")
def test_text_with_some_numbers_is_text(read):
    cloud = read("a.csv", "x,y,z,name,intensity\n1,2,3,oak,high\n1,2,3,12,low\n1,2,3,B7,low\n")
    assert (cloud["name"].tolist(), cloud["intensity"][0]) == (["oak", "12", "B7"], "high")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["é", "±½°€", "Straße", "Œuvre “été”"])
@pytest.mark.parametrize("rows", [0, 2000])
def test_encodings_are_told_apart_by_one_cell(read, encoding, word, rows):
    text = "# coding: latin-1\nx,y,z,note\n" + "1,2,3,a\n" * rows + f"4,5,6,{word}\n"
    assert read("a.csv", text.encode(encoding))["note"][-1] == word


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "cp1251", "utf-8"])
def test_a_title_in_any_code_page_is_passed_over(read, encoding):
    title = "Ѓорѓи" if encoding == "cp1251" else "点群、地形"
    assert read("a.csv", f"{title}\n{CLEAN}".encode(encoding)).xyz.tolist() == XYZ
