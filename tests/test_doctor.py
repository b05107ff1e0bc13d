import json
import os

from helpers import command, command_json, mpiexec


def test_a_sound_job_passes_and_leaves_nothing(tmp_path):
    found = command_json("doctor", tmp_path / "runs" / "new", "--workers", 1, launcher=mpiexec(2))
    assert (found["problems"], found["mpi_library"].split()[0]) == ([], "MPICH")
    assert "libmpi.so" in found["mpi_library_file"]
    assert [(rank["rank"], rank["sees_folder"], rank["writes_folder"]) for rank in found["ranks"]] == [
        (0, True, True),
        (1, True, True),
    ]
    assert all(rank["images_per_second"] > 0 and rank["cores"] and rank["host"] for rank in found["ranks"])
    assert [rank["team"] for rank in found["ranks"]] == [2, 2]
    assert not list(tmp_path.iterdir())


def test_another_librarys_launcher_and_a_folder_that_cannot_be_written_get_remedies(tmp_path):
    (tmp_path / "mpiexec").write_text("#!/bin/sh\necho 'mpiexec (Open MPI) 5.0.0'")
    (tmp_path / "mpiexec").chmod(0o755)
    done = command("doctor", tmp_path / "mpiexec" / "run", env=os.environ | {"PATH": str(tmp_path), "PE_ENV": "GNU"})
    assert (done.returncode, "cray-mpich-abi" in done.stdout) == (2, True)
    assert "is not the launcher of MPICH" in done.stdout
    assert "Put the run in a folder that you can write to" in done.stdout


def test_a_rank_whose_training_step_fails_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'menndl.runtime.child' in sys.orig_argv: os._exit(3)"
    )
    done = command("doctor", tmp_path, "--json", launcher=mpiexec(2), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    [problem] = json.loads(done.stdout)["problems"]
    assert done.returncode == 2
    assert "and 1 more: A training step on" in problem
    assert "exited with status 3" in problem
