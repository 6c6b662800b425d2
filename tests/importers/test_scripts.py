"""`jaxlm import` on launch scripts: what cannot be known, the files beside them, and the limits."""

import random
import re
import time

import pytest

from jaxlm.base.errors import ConfigError, DataError
from jaxlm.importers.shell.launch import Script
from tests.helpers import long_but_for
from tests.importers.samples import imported, of_text
from tests.importers.shell_samples import SCRIPTS

FLAGS = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --global-batch-size 8 --train-iters 10"
LAUNCH = f"torchrun pretrain_gpt.py {FLAGS}"


def arguments(folder, text, **env):
    script = Script(folder / "train.sh", text, env)
    return {entry.key: entry.value for entry in script.arguments}, " ".join(script.account.warnings)


def test_a_blend_of_500_shards_is_whole(tmp_path):
    script = f'for i in $(seq -f %03g 0 499); do\n  D="$D $((10#$i + 1)) $ROOT/shard_$i"\ndone\n{LAUNCH} --data-path $D'
    config = of_text(tmp_path, script, "--env=ROOT=/d")[2]
    assert [(x.path, x.weight) for x in config.data.mixture] == [(f"/d/shard_{i:03}", i + 1) for i in range(500)]


@pytest.mark.parametrize(
    ("start", "message", "flag"),
    [
        ("\nLR=$1", "$1 at {file}, line 2 is not set", "1=0.5"),
        ("shift\nLR=$1", "$2 at {file}, line 2 is not set", "2=0.5"),
        ("\nLR=$RATE", "$RATE at {file}, line 2 is not set", "RATE=0.5"),
        ("LR=$(cat /etc/rate)", "`cat /etc/rate` at {file}, line 1", "LR=0.5"),
        ("LR=<your rate>", "<your rate> at {file}, line 1", "LR=0.5"),
        ("case $SIZE in\n s) LR=0.5;; *) LR=0.1;; esac", "$SIZE at {file}, line 1", "SIZE=s"),
        ("LR=0.1\nif [ -d /runs ]; then LR=0.5; fi", "`[ -d /runs ]` at {file}, line 2", "LINE_2=true"),
    ],
)
def test_an_unknown_is_named_with_its_line_and_the_flag_that_supplies_it(start, message, flag, tmp_path):
    script = f"{start}\n{LAUNCH} \\\n  --lr $LR"
    status, error, _ = of_text(tmp_path, script)
    assert status == 2 and message.format(file=tmp_path / "recipe") in error
    assert f"--lr at {tmp_path / 'recipe'}, line {script.count(chr(10)) + 1}" in error
    assert f"--env {flag.partition('=')[0]}=" in error
    assert of_text(tmp_path, script, "--env", flag)[2].optimizer.lr == 0.5


@pytest.mark.parametrize(
    "start",
    [
        "N=$(awk 'BEGIN {print 2}')",
        "N=$(python -c 'print(2)')",
        "N=$(expr 1+1)",
        "N=$((6 & 3))",
        "N=$((-2 ** 2))",
        "N=$((3 > 2 > 1))",
        "S=123; N=${S:1:1}",
        "S=2; N=${S,,}",
        "S=2; K=S; N=${!K}",
        "N=1; read -n 1 N <<< 2",
        "A=(1 1); mapfile -t A < list; N=${A[1]}",
        "N=0; while read LINE; do let N++; done < list",
        "A[1]=1; A+=(2); N=${A[1]}",
        "A=(1 1); A[$1]=2; N=${A[0]}",
        "A=(1 1); unset 'A[1]'; N=${#A[@]}",
        "A=(shards/*.bin); N=${#A[@]}",
        "f() { grep -q a b; return $?; }; if f; then N=1; else N=2; fi",
        "set -- 1 2; shift $(wc -l < list); N=$1",
        "declare -i N=1+1",
        "N=1; declare -n K=N; K=2",
        "N=1; M=$((N++ + 1))",
        "A=(1); ((A[0]++)); N=${A[0]}",
        "N=1; for ((i = 0, N = 2; i < 1; i++)); do :; done",
        "case a in a) N=1;& b) N=2;; esac",
        "if [ -d a ]; then f() { N=1; }; else f() { N=2; }; fi; f",
    ],
)
def test_what_is_not_followed_is_named_with_its_line(start, tmp_path):
    status, error, _ = of_text(tmp_path, f"\n{start}\n{LAUNCH} --seed $N")
    assert status == 2 and re.search("recipe, line 2 (has|is known only)", error)


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (f"{LAUNCH} --data-path 1 a \\\n # 2 b \\\n 3 c", "line 3 starts with a number"),
        (f"\neval $(python settings.py)\n{LAUNCH}", "What eval at"),
        (f"\nexport $(grep -v '#' settings)\n{LAUNCH}", "What export at"),
    ],
    ids=["blend", "eval", "export"],
)
def test_what_may_be_meant_for_the_launch_and_does_not_reach_it_is_told(script, warning, tmp_path):
    assert warning in arguments(tmp_path, script)[1]


def test_a_config_flag_takes_the_place_of_an_unknown_and_the_environment_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("LR", "0.1")
    assert of_text(tmp_path, f"{LAUNCH} --lr $LR")[0] == 2
    assert of_text(tmp_path, f"{LAUNCH} --lr $LR", "--config.optimizer.lr=0.5")[2].optimizer.lr == 0.5


@pytest.mark.parametrize(
    "start",
    [
        "LR=${1:-0.5}",
        "LR=$1; LR=${LR:-0.5}",
        '[ -z "$LR" ] && LR=0.5',
        'if [ -n "$1" ]; then LR=$1; else LR=0.5; fi',
        "if [ $# -ge 1 ]; then LR=$1; else LR=0.5; fi",
        "LR=0.5; while [ $# -gt 0 ]; do LR=$2; shift 2; done",
        'LR=0.5; while getopts "l:" o; do LR=$OPTARG; done',
        "if [ $GPU = a ]; then LR=0.5; else echo no; exit 1; fi",
        'main() { LR=${1:-0.5}; }; main "$@"',
    ],
)
def test_what_is_unset_takes_the_scripts_default(start, tmp_path):
    assert arguments(tmp_path, f"{start}\n{LAUNCH} --lr $LR")[0]["--lr"] == 0.5


def test_unknown_paths_launcher_settings_and_logging_never_block(tmp_path):
    script = f"""SAVE=<path to checkpoints>
    VOCAB=
    [ -d $SAVE ] && RESUME="--load $SAVE"
    if [ -n "$KEY" ]; then LOGS="--wandb-project $PROJECT --log-interval 5"; fi
    docker run --gpus all $IMAGE torchrun --nnodes $(wc -l < $HOSTS) --master_addr $ADDR pretrain_gpt.py {FLAGS} \\
      --save $SAVE $RESUME --vocab-file $VOCAB --data-path $1/web --micro-batch-size $MBS \\
      --tensor-model-parallel-size $TP $LOGS --bf16 $EXTRA_ARGS"""
    status, account, config = of_text(tmp_path, script)
    assert status == 0 and config.data.train == "${1}/web" and config.precision.compute == "bfloat16"
    assert "--env EXTRA_ARGS=" in " ".join(account["warnings"])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{LAUNCH} --data-path $W a 0.5 b", "--env W="),
        ("python pretrain_gpt.py --seq-length 8 --micro-batch-size $MBS --num-layers 2", "--env MBS="),
        ("source /opt/model.sh\npython pretrain_gpt.py $MODEL --seq-length 8", "--env MODEL="),
        (f"{LAUNCH} --lr 1\n{LAUNCH} --lr 2", "2 launches with different flags"),
        (f"if [ $A = 1 ]; then {LAUNCH} --swiglu; else {LAUNCH}; fi", "--env A="),
        (f"{LAUNCH} \\\n # --bf16 \\\n --swiglu", "ends the command before some of its flags"),
        (f"N=1\n[ $N = 2 ] || exit 1\n{LAUNCH}", "line 2 ends the script before it trains"),
        (f"A=1\nif true; then\n{LAUNCH}", "line 2 has shell syntax"),
        (f'A=1\nB="open\n{LAUNCH}', "line 2 has shell syntax"),
        (f"N=0; for ((i = 0; i < $1; i++)); do let N++; done; {LAUNCH} --seed $N", "--env 1="),
        ("#!/bin/sh\npython train.py model.layers=2", "launches no training"),
    ],
    ids=range(11),
)
def test_an_ambiguous_script_is_refused_with_the_cause(script, message, tmp_path):
    status, error, _ = of_text(tmp_path, script)
    assert status == 2 and message in error


def test_launches_that_differ_in_nothing_that_matters_are_one(tmp_path):
    found, warnings = arguments(tmp_path, f"for i in 1 2; do {LAUNCH} --save run$i; done")
    assert found["--num-layers"] == 2 and "2 launches" in warnings


def test_a_loop_that_restarts_the_training_is_one_launch(tmp_path):
    script = f"pkill -f pretrain_gpt.py\nwhile true; do\n  {LAUNCH} && break\n  sleep 60\ndone"
    assert arguments(tmp_path, script) == arguments(tmp_path, LAUNCH)


@pytest.mark.parametrize("form", [FLAGS, FLAGS.replace(" --", "\n--"), f'ARGS="{FLAGS}"', f"$PYTHON $FILE {FLAGS}"])
def test_flags_with_no_named_program_are_read(form, tmp_path):
    assert " ".join(f"{key} {value}" for key, value in arguments(tmp_path, form)[0].items()) == FLAGS


def test_sbatch_gives_the_gpus_and_so_the_batch(tmp_path):
    script = "#!/bin/bash\n#SBATCH -N 3\n#SBATCH --gres=gpu:a100:4\nsrun python pretrain_gpt.py --micro-batch-size 2 "
    assert of_text(tmp_path, script + FLAGS.replace("--global-batch-size 8", ""))[2].train.global_batch == 24


CONFIG = '{\n"train_batch_size": 8,\n"gradient_clipping": CLIP,\n"zero_optimization": {"stage": 2}\n}\n'


@pytest.mark.parametrize(
    "start",
    [
        f"C=$OUT/ds.$SLURM_JOB_ID.json\ncat <<EOT > $C\n{CONFIG.replace('CLIP', '$CLIP')}EOT",
        'C=made.json; sed "s/CLIP/$CLIP/" template.json > $C',
        "C=$(dirname $0)/ds.json",
    ],
    ids=["here-document", "template", "beside"],
)
def test_the_deepspeed_config_that_a_script_names_is_imported_with_it(start, tmp_path):
    (tmp_path / "template.json").write_text(CONFIG)
    (tmp_path / "ds.json").write_text(CONFIG.replace("CLIP", "0.25"))
    script = f"CLIP=0.25\n{start}\n{LAUNCH} --clip-grad 1 --deepspeed --deepspeed_config $C"
    config = of_text(tmp_path, script)[2]
    assert (config.optimizer.clip_norm, config.mesh.zero) == (0.25, 2)
    if "CLIP" in start:
        assert "gradient_clipping at" in of_text(tmp_path, script.replace("0.25", "$1"))[1]
    else:
        assert imported(tmp_path, tmp_path / "recipe", tmp_path / "ds.json")[2] == config


@pytest.mark.parametrize("name", ["../outside.sh", "link.sh", "{folder}/outside.sh", "$HOME/../outside.sh"])
def test_no_file_outside_the_scripts_folder_is_read(name, tmp_path):
    (tmp_path / "outside.sh").write_text("LR=0.1\n")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/outside.sh").write_text("LR=0.2\n")
    (tmp_path / "own/link.sh").symlink_to(tmp_path / "outside.sh")
    found, warnings = arguments(tmp_path / "own", f"LR=0.5\nsource {name.format(folder=tmp_path)}\n{LAUNCH} --lr $LR")
    assert found["--lr"] == 0.5 and "is not in the script's folder" in warnings


def test_nothing_is_run_or_written(tmp_path):
    arguments(tmp_path, f"cd {tmp_path}; touch a; echo x > b; X=$(mkdir c); eval 'touch d'; {LAUNCH}")
    assert not list(tmp_path.iterdir())


def test_a_script_as_windows_saves_it_gives_the_same_config(tmp_path):
    script = f"#!/bin/bash\nLR=0.5\n{LAUNCH} \\\n  --lr $LR  # caf\xe9\n"
    assert of_text(tmp_path, script.replace("\n", "\r\n").encode("utf-8-sig"))[2] == of_text(tmp_path, script)[2]


ENDLESS = [
    "A=x; while true; do A=$A$A; done",
    "f() { f; }; f",
    "while true; do :; done",
    "for i in {1..999999999}; do :; done",
    "echo {1..99}{1..99}{1..99}{1..99}",
    "A=(x); while :; do A+=(${A[@]}); done",
    "A=xx; while :; do A=${A//x/$A}; done",
    "i=0; A=$(seq 50000); while :; do B[i++]=$A; let i++; done",
    "A=A; echo $((A))",
    'A=\'eval "$A"\'; eval "$A"',
    "f() { if [ -f x ]; then $1; else $1; fi; }\n" + "\n".join(f"g{i}() {{ f g{i + 1}; }}" for i in range(25)) + "\ng0",
]


@pytest.mark.parametrize("start", long_but_for(ENDLESS, 0, 1, 3, 6), ids=range(len(ENDLESS)))
def test_an_endless_script_is_refused_quickly(start, tmp_path):
    began = time.process_time()
    with pytest.raises(DataError, match=r"train.sh, line \d+ .* limit"):
        arguments(tmp_path, f"{start}\n{LAUNCH}")
    assert time.process_time() - began < 10


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_damaged_script_gives_flags_or_a_refusal(count, tmp_path):
    rng = random.Random(0)
    refused = 0
    for _ in range(count):
        text = rng.choice([text for text in SCRIPTS.values() if "while" not in text])
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", "$U", *"\"'`(){}[]<>|&;\\\n#$= "]) + text[at + rng.randrange(4) :]
        try:
            arguments(tmp_path, text.replace("L ", f"{LAUNCH} --save "))
        except (ConfigError, DataError):
            refused += 1
    assert 0 < refused < count
