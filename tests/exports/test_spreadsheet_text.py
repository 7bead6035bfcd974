"""Users' text in a CSV cell."""

import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire_service.exports.spreadsheet_text import text_cell

FORMULAS = ["=1+1", "+a", "-a", "@SUM(A1)", "\ta", "\ra", "\na", "  =a", "\uff1da", '"=a', "'a"]
VALUES = ["1e5", "1E-3", "007", "3.10", "1,5", "2024-01-02", "2024-01-02T10:00Z", "1/2", "12:30"]
VALUES += ["MAR1", "sept2", "1-Dec", "Jan 2, 2024", "3 PM", "50%", "$5", "(5)", " 7 ", "1" * 32]
VALUES += ["TRUE", "false", "NA", "nan", "None", "null", "inf", "#N/A", "#DIV/0!"]
ORDINARY = ["run-1", "e5", "t5", "3f9a", "march", "7b", "v1.2", "a=b", "précision", "1_000", ""]
ORDINARY += ['say "hi"', "a,b", "a;b", "two\nlines", "a\rb", "it's", "gpt2-2024-01-02"]


def cells(line, delimiter=","):
    return [
        cell
        for row in csv.reader(io.StringIO(line, newline=""), delimiter=delimiter)
        for cell in row
    ]


@pytest.mark.parametrize("text", FORMULAS + VALUES)
def test_what_a_spreadsheet_would_run_or_convert_gets_an_apostrophe(text):
    assert cells(f"1,{text_cell(text)},2") == ["1", f"'{text}", "2"]


@pytest.mark.parametrize("text", ORDINARY)
def test_other_text_is_unchanged(text):
    assert cells(f"1,{text_cell(text)},2") == ["1", text, "2"]


def test_pandas_converts_none_of_them():
    for text in VALUES:
        assert pd.read_csv(io.StringIO(f"a\n{text_cell(text)}\n"))["a"].tolist() == [f"'{text}"]


@given(st.text("=+-@;,\t\r\n\"' a1", max_size=8))
def test_no_cell_is_a_formula_whichever_separator_is_assumed(text):
    for delimiter in ",;\t":
        _, *found = cells(f"1,{text_cell(text)},2", delimiter)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in found)


def test_different_names_stay_different():
    names = ["a;=b", "a;'=b", "a;''=b", "=b", "'=b", "7", "'7"]
    assert len(set(map(text_cell, names))) == len(names)
