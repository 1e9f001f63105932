import pickle
import sys
import textwrap

import pytest
import torch
import yaml
from runs import Run, as_words, plugin, plugin_with

from miles_core import InputError, MilesError, PluginError, Prompt, Provider, StepFinished, TokenLoss

LENGTH_REWARD = """
from dataclasses import dataclass
from miles_core import Provider, hookimpl, setting

@dataclass(frozen=True)
class Settings:
    scale: float = setting(1.0, "Reward per token.")

@hookimpl
def miles_reward():
    build = lambda settings, context: lambda episode: settings.scale * len(episode.response_ids)
    return Provider("NAME", build, settings=Settings, default=True, help="Longer is better.")
"""


@pytest.fixture
def install(tmp_path):
    """Lays a package out as pip does."""
    site = tmp_path / "site"

    def run(package, name, source=LENGTH_REWARD, metadata=""):
        module = package.replace("-", "_")
        (info := site / f"{module}-1.2.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n{metadata}")
        (info / "entry_points.txt").write_text(f"[miles.plugins]\n{name} = {module}\n")
        (site / f"{module}.py").write_text(source.replace("NAME", name))
        sys.path.insert(0, str(site))

    return run


def test_an_installed_plugin_changes_a_run_only_when_it_is_named(install, miles, settings, tmp_path):
    install("miles-plugin-length", "length")
    assert miles("train", *as_words(settings), "--save", "without").status == 0
    assert "miles_plugin_length" not in sys.modules
    assert miles("train", *as_words(settings), "--plugin", "length", "--length-scale", 3, "--save", "with").status == 0
    assert all(sample["reward"] == 3 * len(sample["response_ids"]) for sample in Run(tmp_path / "with").samples)
    saved = yaml.safe_load((tmp_path / "with" / "config.yaml").read_text())
    assert (saved["plugins"], saved["plugin_versions"]["length"], saved["length"]) == (["length"], "1.2", {"scale": 3})
    assert "Reward per token." in miles("train", "--plugin", "length", "--help").out


@pytest.mark.parametrize("name", ["local", "local.py", "./local.py"])
def test_a_plugin_may_be_a_module_or_a_file(train, tmp_path, name):
    (tmp_path / "local.py").write_text(LENGTH_REWARD.replace("NAME", "length"))
    assert train({"length.scale": -1, "train.steps": 1}, name).steps[0]["rollout/reward/length"] < -1


def test_miles_plugins_lists_a_broken_one_beside_the_others(install, miles):
    install("miles-plugin-broken", "broken", "import no_such_library")
    install("miles-plugin-length", "length")
    result = miles("plugins")
    assert result.status == 0
    for expected in ("length (miles-plugin-length 1.2)", "Longer is better.", "gsm8k", "no_such_library"):
        assert expected in result.out
    assert miles("train", "quickstart", "--dry-run").status == 0
    assert "miles-plugin-broken 1.2" in miles("train", "quickstart", "--plugin", "broken").err


def test_two_claims_on_a_slot_name_both_packages_until_the_config_chooses(install, plan_of):
    install("first-package", "first")
    install("second-package", "second")
    with pytest.raises(InputError, match=r"first-package 1\.2.*second-package 1\.2.*both claim the reward"):
        plan_of(None, "first", "second")
    assert plan_of({"reward.type": "second"}, "first", "second").config.providers["reward"] == ("second",)


@pytest.mark.parametrize(
    ("words", "reward"),
    [
        ("quickstart --rm-type math --plugin length", "math"),
        ("quickstart --plugin length reward.type=math", "math"),
        ("both.yaml", "math"),
        ("quickstart --rm-type math --custom-rm-path mine.reward", None),
        ("quickstart --custom-rm-path mine.reward reward.type=math", None),
        ("quickstart --rm-type math --rm-url http://127.0.0.1:8000", None),
        ("both.yaml --custom-rm-path mine.reward --rm-type f1", None),
        ("quickstart --plugin length", "length"),
        ("math.yaml --plugin length", "length"),
        ("math.yaml --custom-rm-path mine.reward", "custom_rm"),
    ],
)
def test_a_typed_reward_is_used_or_refused_and_only_a_base_gives_way(install, miles, tmp_path, words, reward):
    install("miles-plugin-length", "length")
    (tmp_path / "mine.py").write_text("def reward(args, sample): return 1")
    base = "model: {path: m}\ndata: {path: d}\ntrain: {steps: 1}\nreward: {type: math}\n"
    (tmp_path / "math.yaml").write_text(base)
    (tmp_path / "both.yaml").write_text(f"{base}plugins: [length]")
    result = miles("train", *words.split(), "--dry-run")
    assert f"# reward: {reward}\n" in result.out if reward else "both claim the reward" in result.err
    assert ("replaces the reward" in result.err) == words.startswith("math.yaml")


def test_two_entry_points_of_one_name_are_refused(install, plan_of):
    install("first-package", "same")
    install("second-package", "same")
    with pytest.raises(InputError, match="both install a plugin named same") as refusal:
        plan_of(None, "same")
    assert "first-package" in str(refusal.value)
    assert "second-package" in str(refusal.value)


def test_a_default_gives_way_to_the_config_and_an_unused_plugin_is_pointed_out(plan_of, logs):
    mine = plugin("advantage", lambda sequences: [])
    assert plan_of(None, mine).config.providers["advantage"] == ("mine",)
    assert plan_of({"loss.advantage": "grpo"}, mine).config.providers["advantage"] == ("grpo",)
    assert any("advantage 'mine' of plugin mine_advantage_plugin is not in use" in line for line in logs)
    with pytest.raises(InputError, match="nothing in this run reads it"):
        plan_of({"grpo.divide_by_std": False}, mine)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("@hookimpl\nasync def miles_reward(): ...", "is async"),
        ("@hookimpl\ndef miles_check_config(config=None): ...", "Remove its default"),
        ("@hookimpl\ndef miles_rewards(): ...", "Did you mean miles_reward?"),
        ("@hookimpl\ndef miles_reward(config): ...", "config"),
        ("def miles_reward(): ...", "lacks the decorator"),
        ("", "no function with the decorator"),
        ("@hookimpl\ndef miles_reward(): return len", "must return a Provider"),
        ("@hookimpl\ndef miles_reward(): return 1 / 0", "ZeroDivisionError"),
        ("@hookimpl\ndef miles_loss(): return Provider.of(len)", "needs slot="),
        ("@hookimpl\ndef miles_reward(): return Provider('math', divmod)", "already has a reward named 'math'"),
        ("@hookimpl\ndef miles_reward(): return [Provider.of(len), Provider.of(abs)]", "marks both"),
        ("@hookimpl\ndef miles_reward(): return Provider('x', divmod, settings=dict)", "frozen=True"),
        ("MILES_API_VERSION = 99", "needs plugin API version 99, but miles-core 0.2.0 has version 1. Upgrade"),
        ("MILES_API_VERSION = '1'", "whole number"),
        ("MILES_REQUIRE = ['other']", "Did you mean MILES_REQUIRES?"),
        ("MILES_REQUIRES = 'other'", "must be a list"),
        ("MILES_REQUIRES = ['not_here']", "Install its package, by convention miles-plugin-not-here"),
        ("MILES_REQUIRES = ['faulty.py']", "Remove one of these"),
        ("from miles_core import SomethingLater", "upgrade"),
        ("@hookimpl\ndef miles_reward(): Provider.of(len)", "Is a `return` missing?"),
        ("@hookimpl\ndef miles_reward(): return Provider('x', lambda episode: 1)", "Provider.of(function)"),
        ("@hookimpl\ndef miles_reward(): return Provider('x', divmod, settings=object())", "not by the instance"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_a_faulty_plugin_is_refused_at_load(miles, tmp_path, source, problem):
    (tmp_path / "faulty.py").write_text(f"from miles_core import Provider, hookimpl\n{source}")
    result = miles("train", "quickstart", "--plugin", "faulty.py", "--dry-run")
    assert result.status == 2
    assert problem in result.err
    assert "faulty.py" in result.err


def test_a_worker_gets_a_file_plugin_as_the_driver_loaded_it(plan_of, tmp_path):
    (tmp_path / "local.py").write_text(LENGTH_REWARD.replace("NAME", "length"))
    plan = plan_of({"length.scale": 2}, "local.py")
    sent = pickle.dumps(plan)
    (tmp_path / "local.py").unlink()
    del sys.modules["local"]
    rebuilt = pickle.loads(sent)
    assert (rebuilt.values, rebuilt.versions) == (plan.values, plan.versions)


def test_a_worker_stops_on_another_version(plan_of, tmp_path):
    (tmp_path / "local.py").write_text("__version__ = '1'\n" + LENGTH_REWARD.replace("NAME", "length"))
    sent = pickle.dumps(plan_of(None, "local"))
    sys.modules["local"].__version__ = "2"
    with pytest.raises(MilesError, match="has plugin local 1, but this worker has 2"):
        pickle.loads(sent)


def test_a_source_and_an_objective_can_be_replaced(train):
    class Counting:
        row = -1

        def draw(self):
            self.row += 1
            return Prompt(self.row, "", [1, 10 + self.row])

    def reinforce(sequence):
        return TokenLoss(-sequence.reward * sequence.logprobs, {"entropy_seen": sequence.entropy})

    reinforce.inputs = {"entropy"}
    run = train({"data.path": None}, plugin("source", Counting()), plugin("objective", reinforce))
    assert [sample["prompt_ids"][1] for sample in run.samples[::4]] == [10, 11, 12, 13]
    by_episode = [-s["reward"] * sum(s["logprobs"]) / len(s["logprobs"]) for s in run.samples[:8]]
    assert run.steps[0]["train/loss"] == pytest.approx(sum(by_episode) / 8, abs=1e-4)
    assert run.steps[0]["train/entropy_seen"] > 1


def fail(*arguments):
    raise RuntimeError("on purpose")


class Failing:
    draw = collect = launch = __call__ = fail


@pytest.mark.parametrize("slot", ["observer", "advantage", "objective"])
def test_a_coroutine_is_refused_where_it_would_not_be_awaited(train, slot):
    async def never_run(argument): ...

    with pytest.raises(InputError, match="is async"):
        train(None, plugin(slot, never_run))


@pytest.mark.parametrize(
    "slot",
    [
        "source",
        "episode",
        "schedule",
        "reward",
        "filter",
        "advantage",
        "correction",
        "objective",
        "transport",
        "launcher",
    ],
)
def test_an_error_names_the_plugin_that_raised_it(train, slot):
    with pytest.raises(PluginError, match=f"{slot} 'mine' of plugin mine_{slot}_plugin.*on purpose"):
        train({"data.path": None} if slot == "source" else None, plugin(slot, Failing()))


def test_a_reward_that_always_raises_exits_1_with_its_traceback(miles, settings, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(args, sample):\n    return sample.metadata['missing']")
    result = miles("train", *as_words(settings), "--custom-rm-path", "mine.reward")
    assert result.status == 1
    assert 'mine.py", line 2, in reward' in result.err
    assert "KeyError: 'missing'" in result.err


def test_an_observer_sees_each_step_and_cannot_stop_the_run(train, logs):
    events = []
    run = train(None, plugin("observer", fail, "broken"), plugin("observer", events.append))
    assert [{"step": e.step, **e.metrics} for e in events if isinstance(e, StepFinished)] == run.steps
    assert any("broken_observer_plugin" in line for line in logs)


def test_checks_and_set_up_come_before_providers_and_closing_goes_backwards_after_an_error(train):
    calls = []

    class Closing(Failing):
        def __init__(self, name):
            self.name = name
            calls.append(f"build {name}")

        def close(self):
            calls.append(f"close {self.name}")
            fail()

    hooks = plugin_with(
        miles_check_config=lambda config: calls.append("check"),
        miles_worker_setup=lambda config: calls.append("set up"),
        miles_filter=lambda: [Provider(name, lambda *_, name=name: Closing(name)) for name in "ab"],
    )
    with pytest.raises(PluginError, match="filter 'a'"):
        train({"filter.names": ["a", "b"]}, hooks)
    assert calls == ["check", "set up", "build a", "build b", "close b", "close a"]


def test_a_plugin_can_add_a_command(miles, tmp_path):
    source = """
        from miles_core import Command, hookimpl

        async def greet(arguments, context):
            print("Hello", *arguments)

        @hookimpl
        def miles_commands():
            return Command("greet", greet, arguments=("NAME",))
    """
    (tmp_path / "greeter.py").write_text(textwrap.dedent(source))
    assert miles("greet", "you", "--plugin", "greeter.py").out == "Hello you\n"


def test_a_required_plugin_is_loaded_first_and_once(install, plan_of, miles):
    install("miles-plugin-length", "length")
    install("miles-plugin-bundle", "bundle", "MILES_REQUIRES = ['length']")
    plan = plan_of(None, "bundle", "length")
    assert (plan.manifest["plugins"], plan.config.providers["reward"]) == (["length", "bundle"], ("length",))
    assert pickle.loads(pickle.dumps(plan)).config == plan.config
    assert "bundle (miles-plugin-bundle 1.2)\n  requires   length" in miles("plugins").out


def test_a_broken_requirement_names_both_packages(install, plan_of):
    install("miles-plugin-base", "base", "MILES_API_VERSION = 2")
    install("miles-plugin-top", "top", "MILES_REQUIRES = ['base']")
    with pytest.raises(InputError, match=r"miles-plugin-top 1\.2.*miles-plugin-base 1\.2.*Upgrade miles-core"):
        plan_of(None, "top")


def test_a_package_with_unreadable_entry_points_hides_no_other(install, plan_of, tmp_path):
    install("miles-plugin-length", "length")
    install("garbled", "garbled")
    (tmp_path / "site/garbled-1.2.dist-info/entry_points.txt").write_text("[miles.plugins]\nno equals sign")
    assert plan_of(None, "length").config.providers["reward"] == ("length",)


def test_state_that_could_be_saved_but_not_loaded_is_refused_at_the_start(train):
    class Forgetful(Failing):
        state_dict = dict

    with pytest.raises(InputError, match="needs both state_dict and load_state_dict"):
        train(None, plugin("reward", Forgetful()))


def test_the_doctor_reports_devices_versions_and_backends(miles):
    result = miles("doctor")
    assert result.status == 0, result.out
    for expected in ("cpu: ", f"torch {torch.__version__}", "launcher local (torch): ready", "No faults"):
        assert expected in result.out
    assert ("engine torch (torch): ready" in result.out) == torch.cuda.is_available()


def test_the_doctor_reports_what_plugins_lack(install, miles):
    source = """if True:
        from miles_core import Provider, hookimpl

        @hookimpl
        def miles_backend():
            return [
                Provider("far", divmod, slot="engine", lacks=lambda: ["No server is installed."]),
                Provider("odd", divmod, slot="trainer", lacks=lambda: 1 / 0),
            ]
    """
    wanted = ["torch>=99", "no-such-package", "optional-one; extra == 'more'"]
    install("miles-plugin-far", "far", source, "".join(f"Requires-Dist: {line}\n" for line in wanted))
    install("miles-plugin-broken", "broken", "1 / 0")
    result = miles("doctor", "--plugin", "missing.py")
    assert result.status == 1
    assert "engine far (far): No server is installed." in result.out
    faults = result.out.partition("Faults")[2]
    for expected in (
        "needs torch>=99",
        "no-such-package is missing",
        "miles-plugin-broken",
        "trainer 'odd'",
        "missing.py",
    ):
        assert expected in faults
    assert "optional-one" not in result.out


@pytest.mark.parametrize("required", ["base", "base.py"])
def test_a_file_that_is_required_imported_and_named_is_one_plugin(plan_of, tmp_path, required):
    (tmp_path / "base.py").write_text(LENGTH_REWARD.replace("NAME", "length"))
    (tmp_path / "child.py").write_text(f"from base import Settings\nMILES_REQUIRES = [{required!r}]")
    plan = plan_of(None, "child.py", "base.py")
    assert len(plan.manifest["plugins"]) == 2
    assert plan.config.section(sys.modules["child"].Settings).scale == 1


def test_a_plugin_file_shadows_no_module(plan_of, tmp_path):
    (tmp_path / "yaml.py").write_text(LENGTH_REWARD.replace("NAME", "length"))
    assert plan_of(None, "yaml.py").config.providers["reward"] == ("length",)
    assert sys.modules["yaml"] is yaml
