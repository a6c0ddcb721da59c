"""Quantised products and experts on the GPU, at the row counts on both sides of each change of kernel."""

import coded_weights
import pytest
from coded_weights import MIXTURES, TYPES, check, write_mixture, write_product

import onnx_fuse


@pytest.mark.parametrize("name, form, dtype", list(coded_weights.products(TYPES)))
def test_products_are_as_exact_as_their_type(name, form, dtype, tmp_path):
    path = tmp_path / "case.onnx"
    row_counts = [1, 8, 33, 500] if "many columns" in form else [1, 2, 3, 5, 8, 9, 17, 32, 33, 70, 129, 1250, 2200]
    check(onnx_fuse, path, write_product(path, name, form, dtype), "cuda", row_counts)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_as_exact_as_their_type(name, dtype, tmp_path):
    path = tmp_path / "case.onnx"
    check(onnx_fuse, path, write_mixture(path, name, dtype), "cuda", [1, 5, 30, 100, 250, 700, 3000])
