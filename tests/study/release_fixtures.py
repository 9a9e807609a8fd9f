"""Helpers for the archived studies that earlier releases wrote."""

import re
import tarfile

import pandas as pd
import pytest

from tests.helpers import ROOT


def extract_fixture(name, directory):
    """Extract the archive `name` of tests/fixtures into `directory`, and return `directory`."""
    with tarfile.open(ROOT / f"tests/fixtures/{name}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def compute_mean(tile):
    """Return the mean of `tile`, like the user function named ``mean`` in the archived studies."""
    return {"mean": tile.rgb.mean()}


def assert_matches_stored_tables(results, output_directory):
    """Assert that `results` contains every value of the cohort tables in `output_directory`."""
    for name, table in results.tables.items():
        stored_table = pd.read_csv(output_directory / f"{name}.csv", dtype={"patient": str})
        for column, values in stored_table.dropna(axis="columns", how="all").items():
            actual = table[column].dropna().tolist()
            if column == "needs_review":
                # Earlier releases did not prefix a reason with the name of its analysis.
                actual = [re.sub(r"^\w+: ", "", reason) for reason in actual]
            assert values.dropna().tolist() == pytest.approx(actual), column
