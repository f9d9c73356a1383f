"""A loop may change how its data is loaded. What loading itself fills is no part of a save."""

from pathlib import Path

import pytest
from resumed_cells import assert_resumes_exactly, kill, make_cell, new_kernel, run_cell, unbroken

from xla_magics import XlaMagicsError

DATA = """
class Scale:
    def __init__(self, factor):
        self.factor = factor
    def __call__(self, x):
        return (torch.stack(x) if type(x) is list else x) * self.factor
class Rows(Dataset):
    def __init__(self):
        self.transform, self.late, self.labels, self.data = Scale(1.0), None, None, None
        self.shifts, self.cache = dict.fromkeys(range(12), 0.0), {}
    def __len__(self):
        return 12
    def __getitem__(self, index):
        x = self.transform(self.read(index)) + self.shifts[index]
        x = x + self.labels[index] if self.labels else x
        return self.late(x) if self.late else x
    def read(self, index):
        if self.data is None:
            self.data = {"all": torch.rand(99_999)}
        self.cache.setdefault(index, torch.rand(99_999))
        return X[index]
    def weaken(self):
        self.transform.factor *= 0.5
def halve(x):
    return x / 2
def weaken(loader):
    loader.dataset.transform.factor *= 0.5
if "loader_of_rows" not in globals():
    rows = Rows()
    loader_of_rows = DataLoader(rows, 3, collate_fn=Scale(1.0))
loader = loader_of_rows
"""
CHANGES = [
    "if epoch == 0: rows.late = halve",
    "if epoch == 0: rows.transform = halve",
    "if epoch == 0: rows.labels = {index: index / 9 for index in range(12)}",
    "if epoch == 0: rows.late = Scale(2.0)\nif epoch == 1: rows.late = None",
    "rows.shifts[epoch] += 1",
    "rows.transform.factor *= 0.5",
    "rows.weaken()",
    "weaken(loader)",
    "loader.collate_fn.factor *= 0.5",
    "if epoch == 0: loader.collate_fn = Scale(0.5)",
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_loading_is_put_back(change, capsys):
    assert_resumes_exactly(make_cell(before=DATA, last=change))
    assert "dits" not in capsys.readouterr().err


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_is_still_there_in_the_same_kernel_is_not_other_data(change):
    kill(cell := make_cell(before=DATA, last=change), kernel=(kernel := new_kernel()))
    assert run_cell(cell, kernel) == unbroken(cell)


def test_another_fold_in_a_data_set_that_the_loop_has_changed_is_refused():
    data = DATA.replace("return X[index]", "return X[index] + self.fold") + "rows.fold = FOLD"
    kill(
        cell := make_cell(before=data, last="rows.weaken()"),
        kernel=(kernel := new_kernel()),
        FOLD=0,
    )
    with pytest.raises(XlaMagicsError, match="other data"):
        run_cell(cell, kernel, FOLD=1)


def test_what_loading_fills_is_not_saved():
    run_cell(make_cell(before=DATA, last="rows.weaken(); model[0].bias.data.zero_()"))
    assert max(path.stat().st_size for path in Path().glob("ckpt/*/*.pt")) < 50_000


def test_a_transform_that_only_the_loop_can_make_is_refused():
    kill(cell := make_cell(before=DATA, last="if epoch == 0: rows.late = lambda x: x / 2"))
    with pytest.raises(XlaMagicsError, match=r"\.late` cannot be put back"):
        run_cell(cell)


def test_a_setting_of_the_data_set_s_class_is_put_back():
    data = DATA.replace("return X[index]", "return X[index] * self.gain") + "Rows.gain = 1.0"
    assert_resumes_exactly(make_cell(before=data, last="Rows.gain *= 0.5"))


def test_a_library_s_transform_is_followed():
    before = """
        from torchvision import transforms
        class Images(TensorDataset):
            def __getitem__(self, index):
                return self.transform(X[index][None, None])[0, 0]
        loader = DataLoader(Images(X), 3)
        loader.dataset.transform = transforms.Compose([transforms.RandomHorizontalFlip(0.0)])
    """
    last = "if epoch == 0: loader.dataset.transform.transforms[0].p = 1.0"
    assert_resumes_exactly(make_cell(before=before, last=last))
