import itertools

import pytest

pytest.register_assert_rewrite("programs", "feeds", "small_models", "coded_weights", "packed_texts")

from programs import BIN, call_fuse  # noqa: E402


def pytest_report_header():
    return f"programs: {BIN}"


@pytest.fixture(scope="session")
def fused(tmp_path_factory):
    """fused(MODEL, *FLAGS) gives the path of the fused file. Tests share it, so they must not change it."""
    folder, numbers, made = tmp_path_factory.mktemp("fused"), itertools.count(), {}

    def fuse(*arguments):
        if arguments not in made:
            model, *flags = arguments
            result = folder / f"{model.stem}-{next(numbers)}.onnx"
            call_fuse(model, result, *flags)
            made[arguments] = result
        return made[arguments]

    return fuse
