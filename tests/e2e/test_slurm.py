"""Real SLURM nodes, inside testbed.sh."""

import sys

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    events,
    in_testbed,
    layout,
    log,
    needs_testbed,
    sample_records,
    write_jsonl,
)

from nexa_ds.corpus.store import Corpus


@pytest.mark.slow
@needs_testbed
def test_slurm_signals_requeues_and_finishes(reference, job, tmp_path):
    # SLURM sends the signal as soon as less than 120 s are left. Here that is at once, so that the job cannot
    # finish first; after the requeue it gets more time.
    script = """
        wait_for_all() { while [[ -n $(squeue -h) ]]; do sleep 0.5; done; }
        submit() { sbatch --parsable --nodes 2 --ntasks-per-node 1 --output "$1" "${@:2}"; }
        id=$(submit train.out --time 10 $NEXA_ROOT/launch/pretrain.sbatch "$@")
        until [[ -f run/config.json ]]; do sleep 0.1; done
        scontrol update job $id TimeLimit=1
        until grep -q requeueing train.out; do sleep 0.1; done
        until [[ $(squeue -h -j $id -o %T) == PENDING ]]; do sleep 0.2; done
        scontrol update job $id TimeLimit=10  # SLURM refuses a start before the old credential expires
        wait_for_all
        scontrol show job $id
        id=$(submit bad.out $NEXA_ROOT/launch/pretrain.sbatch --config nonsense)
        wait_for_all
        scontrol show job $id
    """
    slow_python = tmp_path / "python"  # steps of 2.5 s until the first save, as SLURM looks at its clock twice a minute
    slow_python.write_text(
        f'#!/bin/bash\nFAULT="slow $([[ -d run/checkpoints ]] && echo 0 || echo 2500)" exec {sys.executable} '
        f'{ROOT}/tests/support/inject.py "${{@:4}}"\n'
    )
    slow_python.chmod(0o755)
    done = in_testbed(
        "slurm", f"export NEXA_PYTHON={slow_python}\n{script}", *job, tmp_path / "run", *layout(2, 2), cwd=tmp_path
    )
    good, bad = done.stdout.split("JobId=")[1:]
    assert "JobState=COMPLETED" in good and "Restarts=1" in good and "JobState=FAILED" in bad and "Restarts=0" in bad
    assert len(events(tmp_path / "run", "stop")) == 1 and "a signal" in events(tmp_path / "run", "stop")[0]
    assert_same_run(reference, tmp_path / "run")
    assert "\x1b" not in (tmp_path / "train.out").read_text()


@pytest.mark.slow
@needs_testbed
def test_a_slurm_array_prepares_parts_and_the_time_limit_is_read(config, tmp_path):
    for index in range(4):
        write_jsonl(tmp_path / f"raw/shard-{index}.jsonl", sample_records(10, seed=index))
    script = """
        sbatch --wait --array 0-1 --wrap 'nexa prepare raw --out corpus --vocab-size 400 --part $SLURM_ARRAY_TASK_ID/2'
        srun --time 1 nexa pretrain --config $1 --data corpus --out run --steps 1000000 \\
            --set nexa.compile=false || echo "status $?"
    """
    done = in_testbed("slurm", script, config, cwd=tmp_path)
    corpus = Corpus([tmp_path / "corpus"])
    assert sum(1 for split in ("train", "validation") for _ in corpus.documents(split)) == 120
    assert "status 75" in done.stdout and "time limit" in done.stdout and log(tmp_path / "run")


# A request, and the GPUs that it gets on each node. Another job holds GPU 0 of node1, so three are free there.
GPU_REQUESTS = {
    "--nodes 2 --ntasks-per-node 1 --cpus-per-task 6 --gres gpu:3": [3, 3],
    "--nodes 2 --ntasks-per-node 2 --cpus-per-task 3 --gres gpu:a100:2": [2, 2],
    "--nodes 2 --gres gpu:3": [3, 3],  # fewer CPUs than GPUs
    "--nodes 2 --gpus-per-node 2 --cpus-per-gpu 3": [2, 2],
    "--nodes 2 --gpus-per-node 3 --ntasks-per-node 3 --gpu-bind single:1": [3, 3],
    "--nodes 2 --ntasks-per-node 3 --gpus-per-task 1 --cpus-per-task 2": [3, 3],
    "--nodes 2 --ntasks-per-node 1 --gpus-per-task 3 --cpus-per-task 6": [3, 3],
    "--ntasks 7 --gpus-per-task 1": [3, 4],
    "--gpus 7 --cpus-per-gpu 2": [3, 4],
    "--gpus 7 --nodes 2 --ntasks-per-node 1 --cpus-per-task 4": [3, 4],
    "--gpus 7 --ntasks 7": [3, 4],
    "--gpus a100:4 --nodes 1 --ntasks-per-gpu 1 --mem-per-gpu 100": [0, 4],
}


@pytest.mark.slow
@needs_testbed
def test_each_way_to_ask_slurm_for_gpus_starts_one_rank_a_gpu(job, tmp_path):
    recorder = tmp_path / "python"
    recorder.write_text(
        '#!/bin/bash\necho "$SLURM_PROCID $SLURMD_NODENAME $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK"\n'
    )
    recorder.chmod(0o755)
    (tmp_path / "requests").write_text("".join(f"{request}\n" for request in GPU_REQUESTS))
    script = """
        submit() {
          id=$(sbatch --parsable --output "$1" $2 $NEXA_ROOT/launch/pretrain.sbatch "${@:3}")
          while [[ -n $(squeue -h -j $id) ]]; do sleep 0.1; done
        }
        other=$(sbatch --parsable --nodelist node1 --gres gpu:1 --wrap 'sleep 600')
        until [[ $(squeue -h -j $other -o %T) == RUNNING ]]; do sleep 0.1; done
        while read -r request; do NEXA_PYTHON=$PWD/python submit "$((n++)).out" "$request"; done <requests
        mkdir bin && ln -s /bin/false bin/scontrol
        n=0
        while read -r request; do
          PATH=$PWD/bin:$PATH NEXA_PYTHON=$PWD/python submit "$((n++)).without-scontrol" "$request"
        done <requests
        submit real.out "--nodes 2 --gres gpu:1" "$@"
        scontrol show job $id
    """
    done = in_testbed("slurm", script, *job, tmp_path / "run", cwd=tmp_path)
    for index, (request, counts) in enumerate(GPU_REQUESTS.items()):
        text = (tmp_path / f"{index}.out").read_text()
        ranks = sorted(line.split(" ") for line in text.splitlines())
        expected = [
            [node, str(local), ",".join(str(first + gpu) for gpu in range(count))]
            for node, first, count in zip(("node1", "node2"), (1, 0), counts, strict=True)
            for local in range(count)
        ]
        assert [rank[1:4] for rank in ranks] == expected, f"{request}\n{text}"
        assert sorted((tmp_path / f"{index}.without-scontrol").read_text().splitlines()) == sorted(text.splitlines())
        assert index or {rank[4] for rank in ranks} == {"2"}  # the node's six CPUs are shared out
    # The testbed's GPUs do not exist, so the real thing must refuse them, once.
    said = (tmp_path / "real.out").read_text()
    assert "ExitCode=2:0" in done.stdout and "Restarts=0" in done.stdout, said
    assert said.count("SLURM grants GPUs") == 2 and "attempt" not in said and not (tmp_path / "run/run.json").exists()
