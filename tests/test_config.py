import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from miles_core import InputError
from miles_core.config import limits, spelling
from miles_core.config.files import read_config
from miles_core.plugins.discovery import PluginSet

ROOT = Path(__file__).parent.parent


@pytest.fixture
def resolved(miles):
    def run(*words):
        result = miles("train", *words, "--dry-run")
        assert result.status == 0, result.err
        return yaml.safe_load(result.out)

    return run


def test_a_file_flags_and_keys_resolve_to_the_same_config(resolved, tmp_path, model, prompts):
    (tmp_path / "run.yaml").write_text(f"""
        model: {{path: {model}}}
        data: {{path: {prompts}, shuffle: true}}
        rollout: {{stop: [a, "1"], temperature: 0.7}}
        reward: {{type: gsm8k}}
        optim: {{lr: 1e-5}}
        grpo: {{divide_by_std: false}}
        train: {{steps: 3}}
    """)
    flags = "--rollout-shuffle --rollout-stop a 1 --rollout-temperature=0.7 --rm-type gsm8k --lr 1e-5 --num-rollout 3"
    keys = "data.shuffle=true rollout.stop=[a,'1'] rollout.temperature=.7 reward.type=gsm8k optim.lr=1e-5 train.steps=3"
    paths = ["--hf-checkpoint", model, "--prompt-data", prompts]
    from_file = resolved("run.yaml")
    assert from_file == resolved(*paths, *flags.split(), "--disable-grpo-std-normalization")
    assert from_file == resolved(*paths, *keys.split(), "grpo.divide_by_std=false")
    assert (from_file["optim"]["lr"], from_file["grpo"]["divide_by_std"]) == (1e-5, False)


def test_the_command_line_overrides_the_file_and_the_last_word_wins(resolved):
    config = resolved("quickstart", "--lr", "1", "optim.lr=2", "--no-rollout-shuffle", "eval_sets.paths=null")
    assert (config["optim"]["lr"], config["data"]["shuffle"]) == (2, False)


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ("", "--advantage-estimator gspo"),
        ("--advantage-estimator gspo", "--advantage-estimator grpo"),
        ("--advantage-estimator reinforce_plus_plus", "--advantage-estimator rloo"),
        ("", "--use-ema --rollout-weights ema"),
        ("", "--loss-type sft_loss"),
        ("--loss-type sft_loss", "--loss-type policy_loss"),
        ("", "--plugin fully_async"),
        ("--plugin fully_async --no-use-tis --max-weight-staleness 0", "--lr 0.5"),
    ],
)
def test_a_saved_configs_defaults_follow_what_is_changed(miles, resolved, model, prompts, tmp_path, first, change):
    words = ["--hf-checkpoint", model, "--prompt-data", prompts, "--rm-type", "gsm8k", "--num-epoch", 1, *first.split()]
    (tmp_path / "saved.yaml").write_text(miles("train", *words, "--dry-run").out)
    assert resolved("saved.yaml", *change.split()) == resolved(*words, *change.split())


def test_a_repeated_list_or_map_adds_up_and_a_key_replaces(resolved, prompts):
    words = "--rollout-stop a --rollout-stop b c --reward-terms math 1 f1 2 --reward-terms gsm8k 3 f1 4"
    sets = ["--eval-prompt-data", "one", prompts, "--eval-prompt-data", "two", prompts]
    arguments = ["--apply-chat-template-kwargs", '{"a": 1}', "--apply-chat-template-kwargs", '{"b": 2}']
    config = resolved("quickstart", *words.split(), *sets, *arguments, "--prompt-data", "a", "data.path=b")
    assert config["rollout"]["stop"] == ["a", "b", "c"]
    assert config["reward"]["terms"] == {"math": 1, "f1": 4, "gsm8k": 3}
    assert list(config["eval_sets"]["paths"]) == ["one", "two"]
    assert (config["data"]["chat_template_kwargs"], config["data"]["path"]) == ({"a": 1, "b": 2}, "b")
    assert resolved("quickstart", "--rollout-stop", "a", "rollout.stop=[b]")["rollout"]["stop"] == ["b"]


@pytest.mark.parametrize(
    "flag", ["--prompt-data", "--hf-checkpoint", "--custom-rm-path", "--rm-type", "--rm-url", "--eval-prompt-data sums"]
)
def test_a_second_input_is_refused(miles, flag):
    result = miles("train", "quickstart", *f"{flag} a {flag} b".split(), "--dry-run")
    assert (result.status, f"{flag} is given twice" in result.err) == (2, True), result.err


def test_a_repeated_number_or_range_is_replaced_aloud_and_a_repeated_input_may_agree(miles):
    words = "--lr 1 --lr 2 --random-reply-len 1 2 --random-reply-len 3 4 --hf-checkpoint m --hf-checkpoint m"
    result = miles("train", "--plugin", "random_async", "--num-rollout", 1, *words.split(), "--dry-run")
    config = yaml.safe_load(result.out)
    assert (config["optim"]["lr"], config["random"]["reply_len"]) == (2, [3, 4])
    assert "--lr is given again" in result.err


def test_only_active_sections_are_saved(resolved):
    config = resolved("quickstart")
    assert "eval_sets" in config
    assert not {"math", "custom_rm", "dump"} & config.keys()
    assert "min_lr" not in config["optim"]


@pytest.mark.parametrize(
    "text",
    ["${oc.env:HOME}", "\\${x}", "???", "null ", "1e3", "no", "010", "1:30", "09:30", "a: b", "\n\n", "\u00e9\x1b"],
)
def test_any_text_survives_the_saved_config(miles, tmp_path, text):
    first = miles("train", "quickstart", "--rollout-stop", text, "--input-key", text, "--dry-run").out
    (tmp_path / "saved.yaml").write_text(first)
    assert miles("train", "saved.yaml", "--dry-run").out == first
    saved = read_config(tmp_path / "saved.yaml")
    assert (saved["rollout"]["stop"], saved["data"]["input_key"]) == ([text], text)


def test_paths_and_functions_are_found_beside_the_config(resolved, tmp_path, model):
    folder = tmp_path / "experiment"
    folder.mkdir()
    (folder / "rows.jsonl").touch()
    (folder / "beside.py").write_text("def reward(args, sample): return 1")
    content = {"data": {"path": "rows.jsonl"}, "custom_rm": {"path": "beside.reward"}, "train": {"steps": 1}}
    (folder / "run.yaml").write_text(yaml.safe_dump(content))
    config = resolved("experiment/run.yaml", "--hf-checkpoint", model)
    assert (config["data"]["path"], config["run"]["import_paths"]) == (str(folder / "rows.jsonl"), [str(folder)])


def test_the_config_is_frozen(plan_of):
    config = plan_of().config
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.optim.lr = 1
    with pytest.raises(TypeError, match="read-only"):
        config.reward.terms["math"] = 1


def test_help_lists_every_setting(miles):
    text = "".join(miles(command, "--help").out for command in ("train", "report", "export", "chat"))
    for setting in PluginSet().catalog:
        assert setting.help
        assert f"  {setting.flag} " in text
        assert f"[{setting.key}," in text


def test_the_generated_pages_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text() == text, "Run `make docs`."


def test_the_api_help_and_dry_runs_do_not_import_torch():
    script = """if True:
        import sys
        from miles_core.cli.main import main
        for words in (["--help"], ["train", "--help"], ["plugins"], ["train", "quickstart", "--dry-run"]):
            assert main(words) == 0
        assert not {"torch", "transformers"} & sys.modules.keys()
    """
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.DEVNULL, check=False).returncode == 0


def test_defaults_in_a_saved_config_do_not_count_as_set(miles, resolved, tmp_path):
    (tmp_path / "saved.yaml").write_text(miles("train", "quickstart", "--dry-run").out)
    assert "beta1" not in resolved("saved.yaml", "--optimizer", "sgd")["optim"]
    (tmp_path / "saved.yaml").write_text(miles("train", "quickstart", "--adam-beta1", 0.5, "--dry-run").out)
    assert "--adam-beta1" in miles("train", "saved.yaml", "--optimizer", "sgd", "--dry-run").err


def test_terms_replace_the_reward_of_a_recipe(resolved):
    assert resolved("quickstart", "--reward-terms", "gsm8k", 1, "math", 2)["reward"]["type"] is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_from_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes("# Caf\u00e9\r\n\r\noptim:\r\n  lr: 1e-6  \r\n".encode(encoding))
    assert read_config(tmp_path / "run.yaml") == {"optim": {"lr": 1e-6}}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"train:\n  steps: 0100", "line 2: YAML reads 0100 in base 8"),
        (b"reward: {timeout: 1:30}", "line 1: YAML reads 1:30"),
        (b"optim.lr: 1\noptim: {lr: 2}", "sets optim.lr twice"),
        (b"optim:\n\tlr: 1", "Line 2 is indented with a tab"),
        (b"optim:\n  lr: 1\n  beta1:\xc2\xa00.5\n  eps: 1", "Line 3 has a no-break space"),
        (b"```yaml\noptim: {lr: 1}\n```", "Line 1 is a code fence"),
        (b"optim: {lr: 1}\n# caf\xe9", "line 2 is not UTF-8"),
        (b"# Nothing yet", "is empty"),
        (b"a: " + b"[" * 33 + b"]" * 33, "line 1 is nested deeper than the limit"),
        (b"a: " + b"[" * 500_000, " nest"),
        (b"#" * 2_000_000, "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_would_be_misread_is_refused(miles, tmp_path, content, problem):
    (tmp_path / "run.yaml").write_bytes(content)
    result = miles("train", "run.yaml", "--dry-run")
    assert (result.status, "run.yaml" in result.err, problem in result.err) == (2, True, True), result.err


def growing(link, first="x"):
    """Eleven keys, each with nine references to the one before."""
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {link(f'a{n}')}\n" for n in range(11))


BOMBS = {
    "texts": (growing(lambda key: f"${{{key}}}" * 9), "1,048,576 characters"),
    "lists": (growing(lambda key: str([f"${{{key}}}"] * 9)), "10,000 keys and values"),
    "resolvers": (growing(lambda key: repr(f"${{oc.select:{key},x}}" * 9)), "1,048,576 characters"),
    "aliases": (growing(lambda key: f"[{f'*{key},' * 9}]"), "10,000 keys and values"),
    "aliases of a long text": (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 900}]", "1,048,576 characters"),
    "references to a long text": (f"a: {'x' * 500_000}\nb: {'${a}' * 900}", "1,048,576 characters"),
    "many references": (f"a: 1\nb: {'${a}' * 1001}", "1,000 interpolations"),
    "a long text to parse": (f"a: 1\nb: {'$ ' * 400_000}${{a}}", "50,000 characters"),
    "nested references": (f"a: {'${' * 400}a{'}' * 400}", "32 levels"),
    "a chain": ("".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(17)) + "a17: 1", "limit of 16"),
    "a circle": ("a: ['${b}']\nb: ['${a}']", "32 levels"),
    "a config in a text": ("a: |-\n  ${oc.create:'c: \\${.b}'}", "oc.create"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_config_that_would_grow_without_end_is_refused(tmp_path, name):
    content, limit = BOMBS[name]
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(InputError, match=rf"run\.yaml.*{limit}"):
        read_config(tmp_path / "run.yaml")


def test_flags_and_python_have_the_limits_of_a_file(miles, plan_of):
    for depth in (40, 50_000):
        nested = '{"a": ' + "[" * depth + "]" * depth + "}"
        assert miles("train", "quickstart", "--apply-chat-template-kwargs", nested, "--dry-run").status == 2
    assert "10,000 keys" in miles("train", "quickstart", "--rollout-stop", *"x" * 10_001, "--dry-run").err
    circle = {}
    circle["a"] = circle
    with pytest.raises(InputError, match="32 levels"):
        plan_of({"data.chat_template_kwargs": circle})


def test_interpolations_mean_what_they_do_to_omegaconf(tmp_path):
    text = r"""
        a: {x: [1, 2.5], y: '${.x[1]}', z: '${..b}-${a.x.0}', literal: '\${b}'}
        b: x
        c: ['${a}', '${a.${b}}', 'in ${a.x}', '${oc.select:absent,4}', '${oc.dict.keys:a}', '${oc.decode:"[1]"}']
        d: ${c.0.literal}???
    """
    (tmp_path / "run.yaml").write_text(text)
    assert read_config(tmp_path / "run.yaml") == OmegaConf.to_container(OmegaConf.create(text), resolve=True)


def test_the_docs_state_the_limits():
    table = (ROOT / "docs/configuration.md").read_text().partition("## Limits")[2]
    for name, limit in vars(limits).items():
        assert not name.startswith("MAX_") or f" {limit:,}" in table, name


def test_json_with_tabs_is_a_config_too(tmp_path):
    (tmp_path / "run.json").write_text('{\n\t"optim": {"lr":\t1e-6}\n}')
    assert read_config(tmp_path / "run.json") == {"optim": {"lr": 1e-6}}


def test_a_forgotten_value_is_pointed_out(tmp_path, logs):
    (tmp_path / "run.yaml").write_text("data:\noptim:\n  lr:\n  eps: null\nrollout:\n  stop: ''")
    read_config(tmp_path / "run.yaml")
    assert [line.partition(" has no value")[0][-6:] for line in logs] == ["line 3"]


def test_a_glob_and_trl_functions_are_found_beside_the_config(resolved, miles, tmp_path, model):
    (folder := tmp_path / "try [2]").mkdir()
    (folder / "part-1.csv").write_text("prompt\nHi")
    (folder / "beside.py").write_text("def reward(completions): ...")
    (folder / "run.yaml").write_text("data: {path: part-*.csv}\ntrl: {reward_funcs: [beside.reward]}")
    config = resolved(folder / "run.yaml", "--hf-checkpoint", model, "--num-rollout", 1)
    assert '"prompt": "Hi"' in miles("data", config["data"]["path"]).out


def test_a_null_among_template_variables_is_kept(resolved):
    config = resolved("quickstart", "--apply-chat-template-kwargs", '{"documents": null}')
    assert config["data"]["chat_template_kwargs"] == {"documents": None}


@pytest.mark.parametrize(("typed", "meant"), [("--steps", "--num-rollout"), ("--batch-size", "--rollout-batch-size")])
def test_another_trainers_flag_is_answered_with_ours(miles, typed, meant):
    assert f"Did you mean {meant}?" in miles("train", "quickstart", typed, 2, "--dry-run").err


def test_the_flags_that_other_trainers_names_lead_to_exist_and_those_names_do_not():
    flags = PluginSet().catalog.by_flag
    assert spelling._ELSEWHERE.keys() <= flags.keys()
    assert not flags.keys() & " ".join(spelling._ELSEWHERE.values()).split()


def test_a_run_folder_is_not_taken_for_a_config_nor_a_config_for_data(miles, train):
    folder = train({"train.steps": 1}).folder
    assert f"give --load {folder}" in miles("train", folder).err
    assert "looks like a config" in miles("data", folder / "config.yaml").err
