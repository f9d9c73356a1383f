"""What the notebook changes in a library holds on the cores too."""

import pytest

ZERO = "torch.zeros(1)"
# What to remember, the edit, how to undo it, and a value that shows it.
EDITS = {
    "a switch": (
        "from PIL import ImageFile",
        "ImageFile.LOAD_TRUNCATED_IMAGES = True",
        "ImageFile.LOAD_TRUNCATED_IMAGES = False",
        "ImageFile.LOAD_TRUNCATED_IMAGES",
    ),
    "a function that calls the original": (
        "old = F.relu",
        "F.relu = lambda x, inplace: old(x) + 1",
        "F.relu = old",
        f"nn.ReLU()({ZERO}).item()",
    ),
    "a built-in function": (
        "import math; old = math.erf",
        "math.erf = lambda x: old(x) + 1",
        "math.erf = old",
        "math.erf(0)",
    ),
    "methods, in a loop in a function": (
        "import functools; olds = {kind: kind.forward for kind in (nn.Tanh, nn.SiLU)}",
        "def patch():\n  for kind, old in olds.items():\n"
        "    kind.forward = functools.wraps(old)(lambda self, x, old=old: old(self, x) + 1)\n"
        "patch()",
        "for kind, old in olds.items(): kind.forward = old",
        f"nn.Tanh()({ZERO}).item(), nn.SiLU()({ZERO}).item()",
    ),
    "an inherited method": (
        "",
        "setattr(nn.Tanh, 'train', lambda self, mode: self)",
        "del nn.Tanh.train",
        "nn.Tanh().eval().training",
    ),
    "a class method": (
        "from fractions import Fraction; old = vars(Fraction)['from_float']",
        "Fraction.from_float = classmethod(lambda cls, x: old.__func__(cls, x) + 1)",
        "Fraction.from_float = old",
        "int(Fraction.from_float(1.0))",
    ),
    "a library's decorator": (
        "old = nn.Softsign.forward",
        "nn.Softsign.forward = torch.no_grad()(nn.Softsign.forward)",
        "nn.Softsign.forward = old",
        f"nn.Softsign()({ZERO}.requires_grad_()).requires_grad",
    ),
    "a class, by its subclass": (
        "import wave; old, early = wave.Error, wave.Error()",
        "class Mine(old): pass\nwave.Error = Mine",
        "wave.Error = old",
        "wave.Error.__name__, isinstance(wave.Error(), old), type(early) is old",
    ),
    "a partial": (
        "import functools, json; old = json.dumps",
        "json.dumps = functools.partial(old, sort_keys=True)",
        "json.dumps = old",
        "json.dumps(dict(b=0, a=0))",
    ),
    "a table": (
        "from transformers.activations import ACT2FN, get_activation as get\n"
        "old = dict.get(ACT2FN, 'relu')",
        "ACT2FN['relu'] = nn.Identity",
        "ACT2FN['relu'] = old",
        "type(get('relu')).__name__",
    ),
    "a string in a table": (
        "import mimetypes",
        "mimetypes.suffix_map['.tgz'] = '.zip'",
        "mimetypes.suffix_map['.tgz'] = '.tar.gz'",
        "mimetypes.suffix_map['.tgz']",
    ),
    "a script's arguments": (
        "import argparse, sys; parser = argparse.ArgumentParser(); parser.add_argument('--lr')",
        "sys.argv.extend(['--lr', '3'])",
        "del sys.argv[-2:]",
        "parser.parse_known_args()[0].lr",
    ),
    "the default dtype": (
        "",
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_dtype(torch.float32)",
        f"{ZERO}.itemsize",
    ),
    "gradients": (
        "",
        "torch.set_grad_enabled(False)",
        "torch.set_grad_enabled(True)",
        "torch.is_grad_enabled()",
    ),
    "determinism": (
        "",
        "torch.use_deterministic_algorithms(True, warn_only=True)",
        "torch.use_deterministic_algorithms(False)",
        "torch.get_deterministic_debug_mode()",
    ),
    "the precision of decimals": (
        "from decimal import Decimal, getcontext",
        "getcontext().prec, getcontext().rounding = 2, 'ROUND_DOWN'",
        "getcontext().prec, getcontext().rounding = 28, 'ROUND_HALF_EVEN'",
        "str(Decimal(2) / 3)",
    ),
    "the longest field of a CSV file": (
        "import csv",
        "old = csv.field_size_limit(10**9)",
        "csv.field_size_limit(old)",
        "csv.field_size_limit()",
    ),
    "the precision of products": (
        "import torch_xla.backends as backends",
        "backends.set_mat_mul_precision('highest')",
        "backends.set_mat_mul_precision('default')",
        "backends.get_mat_mul_precision()",
    ),
    "NumPy's errors": ("", "old = np.seterr(divide='raise')", "np.seterr(**old)", "np.geterr()"),
    "NumPy's printing": (
        "",
        "np.set_printoptions(precision=2)",
        "np.set_printoptions(precision=8)",
        "str(np.ones(1) / 3)",
    ),
    "torch's printing": (
        "",
        "torch.set_printoptions(precision=2, sci_mode=True)",
        "torch.set_printoptions(profile='default')",
        "str(torch.ones(1) / 3)",
    ),
    "the depth of recursion": (
        "import sys; old = sys.getrecursionlimit()",
        "sys.setrecursionlimit(4321)",
        "sys.setrecursionlimit(old)",
        "sys.getrecursionlimit()",
    ),
    "OpenCV's threads": (
        "import cv2; cv2.setNumThreads(3)",
        "cv2.setNumThreads(0)",
        "cv2.setNumThreads(3)",
        "cv2.getNumThreads()",
    ),
    "a setter of a global": (
        "import torch.multiprocessing as mp; old = mp.get_sharing_strategy()",
        "mp.set_sharing_strategy('file_system')",
        "mp.set_sharing_strategy(old)",
        "mp.get_sharing_strategy()",
    ),
    "a plot's style": (
        "import matplotlib.pyplot as plt; old = plt.rcParams.copy()",
        "plt.style.use('ggplot'); plt.rcParams['figure.figsize'] = 3, 2",
        "plt.rcParams.update(old)",
        "(axes := plt.Figure().subplots()).plot([0])[0].get_color(), axes.get_facecolor(), "
        "axes.figure.get_size_inches().tolist()",
    ),
    "an option of pandas": (
        "import pandas as pd",
        "pd.options.display.precision = 2",
        "pd.reset_option('display.precision')",
        "str(pd.Series([1 / 3]))",
    ),
    "an option of scikit-learn": (
        "import sklearn; from sklearn.preprocessing import StandardScaler",
        "sklearn.set_config(transform_output='pandas')",
        "sklearn.set_config(transform_output='default')",
        "type(StandardScaler().fit_transform([[1.0]])).__name__",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_and_its_undoing_reach_the_cores(nb, name):
    start, edit, undo, read = EDITS[name]
    seen = []
    for code in (start or "pass", edit, undo):
        nb.run(code)
        seen.append(nb.value(read))
        assert [nb.on_cores(read), nb.on_cores(read)] == [[seen[-1]] * 2] * 2
    assert seen[0] == seen[2] != seen[1]
    assert not nb.value("torch_xla._XLAC._xla_runtime_is_initialized()")


def test_a_patch_shares_the_notebook_s_names_and_outlives_the_cores(nb):
    nb.run("old, calls, SCALE = nn.Tanh.forward, [], 2")
    nb.run("nn.Tanh.forward = lambda self, x: calls.append(SCALE)")
    nb.step("nn.Tanh()(0)")
    nb.run("SCALE = 3")
    nb.failing_step("os.kill(os.getpid(), 9)")
    nb.step("nn.Tanh()(0)")
    nb.run("nn.Tanh.forward = old")
    assert nb.value("calls") == [2, 3]


def test_an_option_waits_for_the_cell_to_import_its_library(new_kernel):
    new_kernel.run("import pandas as pd, sys; from tqdm.auto import tqdm")
    new_kernel.run("tqdm.pandas(); pd.set_option('display.precision', 1, 'display.width', 99)")
    assert new_kernel.on_cores("'pandas' in sys.modules", cores=1) == [False]
    new_kernel.step("pd.set_option('display.width', 50)", cores=1)
    new_kernel.run("pd.set_option('display.max_rows', 7)")
    options = "[pd.get_option(f'display.{name}') for name in ('precision', 'width', 'max_rows')]"
    assert new_kernel.on_cores(options, cores=1) == [[1, 50, 7]]
    assert new_kernel.on_cores("pd.Series([-2]).progress_apply(abs).item()", cores=1) == [2]


def test_a_later_import_in_the_notebook_leaves_a_cell_s_options(new_kernel):
    imports = "import torch, pandas as pd, matplotlib as mpl, torch_xla.backends as backends"
    new_kernel.step(
        f"{imports}\ntorch.set_default_dtype(torch.float64); pd.set_option('display.width', 50)\n"
        "mpl.rc('font', size=7); backends.set_mat_mul_precision('high')",
        cores=1,
    )
    new_kernel.run(f"{imports}\npd.set_option('display.max_rows', 9)")
    options = (
        f"{ZERO}.itemsize, pd.options.display.width, mpl.rcParams['font.size'], "
        "backends.get_mat_mul_precision(), pd.options.display.max_rows"
    )
    assert new_kernel.on_cores(options, cores=1) == [(8, 50, 7, "high", 9)]


@pytest.mark.parametrize(
    "name", ["the default dtype", "gradients", "determinism", "the precision of products"]
)
def test_the_notebook_undoes_a_cell_s_switch_though_its_own_stays_the_same(nb, name):
    start, edit, undo, read = EDITS[name]
    nb.run(start or "pass")
    nb.step(edit)
    assert nb.value(read) not in nb.on_cores(read)
    nb.run(undo)
    assert nb.on_cores(read) == [nb.value(read)] * 2


def test_a_colour_map_that_only_the_notebook_has_does_not_fail_a_plot(new_kernel):
    new_kernel.run("import matplotlib as mpl, matplotlib.pyplot as plt")
    new_kernel.run("mpl.colormaps.register(mpl.colormaps['gray'], name='mine')")
    new_kernel.run("mpl.rc('image', cmap='mine')")
    drawn = "plt.Figure().subplots().imshow([[0]]).cmap.name"
    assert new_kernel.on_cores(drawn, cores=1) == ["viridis"]


def test_a_logger_s_level_outlasts_its_library_s_import_on_the_cores(new_kernel):
    new_kernel.step("import argparse; argparse.ArgumentParser().parse_args()", cores=1)
    new_kernel.run("from transformers import logging; logging.set_verbosity_error()")
    assert new_kernel.on_cores("logging.get_verbosity()", cores=1) == [40]


def test_a_setter_that_only_the_cores_call_is_not_undone(new_kernel):
    new_kernel.step("import torch; torch.hub.set_dir('mine')", cores=1)
    new_kernel.run("import torch\ndef later(): torch.hub.set_dir('other')")
    assert new_kernel.on_cores("torch.hub.get_dir()", cores=1) == ["mine"]


REGISTERING = """
import timm
from torch import nn
from transformers import AttentionInterface
OWN = {{}}
def register(function): OWN[function.__name__] = function
@register
def own(): return {0}
@timm.models.register_model
def mine(**_): return nn.Linear({0}, 1)
AttentionInterface.register("mine", lambda: {0})
"""


def test_what_the_notebook_registers_is_found_by_its_name(new_kernel):
    found = "timm.create_model('mine').in_features, AttentionInterface()['mine'](), OWN['own']()"
    for size in (2, 3):
        new_kernel.run(REGISTERING.format(size))
        assert new_kernel.on_cores(found, cores=1) == [(size,) * 3]


def test_a_checkpoint_loads_with_the_classes_that_the_notebook_called_safe(new_kernel):
    new_kernel.run("import argparse, torch\nclass Config: pass\nconfig = Config(); config.lr = 2")
    new_kernel.run("torch.save(config, 'a.pt'); torch.save(argparse.Namespace(lr=3), 'b.pt')")
    new_kernel.run("torch.serialization.add_safe_globals([Config])")
    assert new_kernel.on_cores("torch.load('a.pt').lr", cores=1) == [2]
    new_kernel.step("torch.serialization.add_safe_globals([argparse.Action])", cores=1)
    new_kernel.run("torch.serialization.add_safe_globals([argparse.Namespace])")
    assert new_kernel.on_cores("[torch.load(f'{x}.pt').lr for x in 'ab']", cores=1) == [[2, 3]]
    new_kernel.run("torch.serialization.clear_safe_globals()")
    safe = "[x in torch.serialization.get_safe_globals() for x in (Config, argparse.Action)]"
    assert new_kernel.on_cores(safe, cores=1) == [[False, True]]


def test_a_method_of_the_user_s_own_module_can_be_replaced(nb):
    (nb.folder / "layers_1.py").write_text("class Layer:\n  def size(self): return 1")
    nb.run("import importlib; importlib.invalidate_caches(); from layers_1 import Layer")
    nb.run("old = Layer.size; Layer.size = lambda self: old(self) + 1")
    assert nb.on_cores("Layer().size()") == [2, 2]
    nb.run("Layer.size = old")
    assert nb.on_cores("Layer().size()") == [1, 1]


def test_a_patch_that_cannot_be_sent_is_named_and_the_cell_runs(nb):
    nb.run("import colorsys, threading; colorsys.extra = lambda lock=threading.Lock(): 1")
    said = nb.step("1").stderr
    nb.run("del colorsys.extra")
    assert "`colorsys.extra` cannot be sent" in said and "lock" in said


@pytest.mark.parametrize(
    "module, register",
    [
        ("torch.nn.modules.module", "register_module_forward_hook"),
        ("torch.nn.modules.module", "register_module_parameter_registration_hook"),
        ("torch.optim.optimizer", "register_optimizer_step_pre_hook"),
    ],
)
def test_a_hook_on_everything_is_named_at_each_step_until_it_is_removed(nb, module, register):
    nb.run(f"from {module} import {register} as register\ndef double(*_): pass")
    nb.run("handle = register(double)")
    said = [nb.step("1").stderr for _ in range(2)]
    nb.run("handle.remove()")
    assert all("The cores run without `double`" in each for each in said)
    assert nb.step("1").stderr == ""


def test_anomaly_detection_stays_in_the_notebook_and_the_step_says_so(nb):
    nb.run("torch.autograd.set_detect_anomaly(True)")
    said, on_cores = nb.step("1").stderr, nb.on_cores("torch.is_anomaly_enabled()")
    nb.run("torch.autograd.set_detect_anomaly(False)")
    assert "`set_detect_anomaly` stays in the notebook" in said
    assert on_cores == [False, False]


def test_new_cores_name_once_what_a_step_had_set_in_a_library(new_kernel):
    new_kernel.run("from torch import nn\nimport torch\nclass CFG: lr = 1")
    new_kernel.step("nn.Tanh.forward = lambda self, x: x; CFG.lr = 2", cores=1)
    assert "start without" not in new_kernel.step("torch.set_grad_enabled(False)", cores=1).text
    new_kernel.failing_step("import os; os.kill(os.getpid(), 9)", cores=1)
    said = new_kernel.step("1", cores=1).stderr
    assert "set: `nn.Tanh.forward` and `torch.set_grad_enabled`. Run that code again" in said
    assert "start without" not in new_kernel.step("1", "--fresh", cores=1).text


def test_a_switch_beside_load_ext_counts(new_kernel):
    new_kernel.run("%unload_ext xla_magics")
    new_kernel.run("%load_ext xla_magics\nimport calendar; calendar.EPOCH = 5")
    assert new_kernel.on_cores("calendar.EPOCH", cores=1) == [5]
