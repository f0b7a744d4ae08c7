"""The examples, and every block of code in the README and the docs, run as written."""

import doc_blocks
import pytest
from support import ROOT, make_launch_command, run_checked

from tokenferry._cli.bench.native import MPI_ENVIRONMENT


def test_the_demo():
    assert "matches one process" in run_checked(make_launch_command(2, ROOT / "examples/moe_layer.py"))


def test_the_python_of_the_docs(tmp_path):
    """One job runs all blocks, since importing torch takes longer than they do."""
    output = run_checked(
        make_launch_command(2, ROOT / "tests/python/support/doc_contexts.py"),
        cwd=tmp_path,
        env={"HF_HUB_OFFLINE": "1"},
    )
    ran = [line.removeprefix("ran ") for line in output.splitlines() if line.startswith("ran ")]
    assert ran == [str(block) for block in doc_blocks.find_blocks("python")] != []


@pytest.mark.parametrize("block", doc_blocks.find_blocks("cpp"), ids=str)
def test_the_cpp_of_the_docs(block, prefix, tmp_path):
    """Each block is a whole program, and is built by the project that the docs show."""
    (project,) = doc_blocks.find_blocks("cmake")
    (tmp_path / "CMakeLists.txt").write_text(project.source)
    (tmp_path / "main.cpp").write_text(f'#line {block.line} "{block.page}"\n{block.source}')
    run_checked(make_launch_command(2, build_project(tmp_path, prefix, tmp_path / "build") / "ranks"))


@pytest.mark.parametrize("fence", ["```", "```py", "  ~~~c++"])
def test_a_block_that_nothing_would_run_is_refused(fence):
    with pytest.raises(ValueError, match=r"new\.md:3 "):
        list(doc_blocks.parse("new.md", f"Text\n{fence}\nx = 1\n{fence.rstrip('pyc+')}\n"))


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed copy of the library that `make test` has built."""
    directory = tmp_path_factory.mktemp("prefix")
    run_checked(["cmake", "--install", ROOT / "build/release", "--prefix", directory])
    return directory


def build_project(project, prefix, directory):
    run_checked(["cmake", "-S", project, "-B", directory, f"-DCMAKE_PREFIX_PATH={prefix}"])
    run_checked(["cmake", "--build", directory, "-j2"])
    return directory


@pytest.fixture(scope="module")
def built(prefix, tmp_path_factory):
    return build_project(ROOT / "examples", prefix, tmp_path_factory.mktemp("examples"))


def test_cpp_under_the_launcher_and_alone(built):
    assert sorted(run_checked(make_launch_command(2, built / "round_trip")).splitlines()) == [
        "rank 0 of 2: 2",
        "rank 1 of 2: 4",
    ]
    assert run_checked([built / "round_trip"]) == "rank 0 of 1: 2\n"


def test_cpp_under_mpi(built):
    lines = run_checked(
        ["mpirun", "--oversubscribe", "-n", "3", built / "mpi_ring"], env=MPI_ENVIRONMENT
    ).splitlines()
    assert sorted(lines) == [f"rank {rank} heard from rank {(rank - 1) % 3}" for rank in range(3)]


def test_micro_batches():
    assert (
        run_checked(make_launch_command(2, ROOT / "examples/micro_batches.py")).count(
            "both micro-batches are right"
        )
        == 2
    )
