"""`gather` in the notebook, on the lists that `--out` makes."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from xla_magics import XlaMagicsError, gather


@pytest.mark.parametrize("length", [1, 3, 8, 9, 23])
@pytest.mark.parametrize("form", [list, torch.tensor, lambda rows: torch.tensor(rows).numpy()])
def test_gather_drops_the_padding_of_any_length(length, form):
    samplers = [DistributedSampler(range(length), 8, rank, seed=1) for rank in range(8)]
    by_rank = [form(list(sampler)) for sampler in samplers]
    assert list(map(int, gather(by_rank, samplers[0]))) == list(range(length))


def test_gather_refuses_what_it_cannot_put_in_order():
    with pytest.raises(XlaMagicsError, match="Rank 1 has 1 predictions"):
        gather([[0, 2], [1]], 4)
    with pytest.raises(XlaMagicsError, match="RandomSampler"):
        gather([[0], [1]], DataLoader(range(2), shuffle=True))


def gathered(form):
    """Of 7 samples on 2 cores, whose predictions `form` makes from their indices."""
    samplers = [DistributedSampler(range(7), 2, rank, seed=1) for rank in range(2)]
    return gather([form(list(sampler)) for sampler in samplers], samplers[0])


def in_batches(form, size=3):
    return lambda ids: [form(ids[start : start + size]) for start in range(0, len(ids), size)]


def columns(ids):
    return {"id": [f"s{i}" for i in ids], "score": torch.tensor(ids)}


@pytest.mark.parametrize("form", [columns, in_batches(columns)])
def test_a_dict_is_gathered_by_column(form):
    result = gathered(form)
    assert result["id"] == [f"s{i}" for i in range(7)] and result["score"].tolist() == [*range(7)]


def test_a_list_of_records_stays_one():
    assert gathered(lambda ids: [{"id": i} for i in ids]) == [{"id": i} for i in range(7)]


@pytest.mark.parametrize("index", [None, "id"])
@pytest.mark.parametrize("size", [None, 1, 3])
def test_data_frames_keep_an_index_of_ids_and_are_otherwise_numbered_anew(index, size):
    def frame(ids):
        table = pd.DataFrame({"id": [f"s{i}" for i in ids], "score": ids})
        return table.set_index(index) if index else table

    result = gathered(in_batches(frame, size) if size else frame)
    pd.testing.assert_frame_equal(result, frame([*range(7)]))


@pytest.mark.parametrize("form", [np.array, lambda words: list(np.array(words))])
def test_numpy_strings(form):
    result = gathered(lambda ids: form(["x" * i for i in ids]))
    assert result.tolist() == ["x" * i for i in range(7)]


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_items_of_different_shapes_come_as_a_list(ones):
    result = gathered(lambda ids: [ones((i, 4)) for i in ids])
    assert [item.shape for item in result] == [(i, 4) for i in range(7)]


def test_items_whose_lengths_add_up_by_chance_are_not_taken_for_batches():
    result = gather([[torch.ones(0), torch.ones(2)], [torch.ones(1), torch.ones(1)]], 4)
    assert [len(item) for item in result] == [0, 1, 2, 1]


def test_batches_padded_to_different_lengths_come_as_rows():
    result = gathered(in_batches(lambda ids: torch.tensor(ids)[:, None].expand(-1, len(ids))))
    assert [row[0] for row in result] == [*range(7)]


@pytest.mark.parametrize("form", [torch.tensor, lambda i: torch.tensor([i]), np.int64])
def test_scalars_and_batches_of_one_become_one_array(form):
    assert gathered(lambda ids: [form(i) for i in ids]).tolist() == [*range(7)]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (set, "gave a set"),
        (lambda ids: "abcd", "gave a str"),
        (lambda ids: None, "gave a NoneType"),
        (lambda ids: torch.tensor(1), "gave a Tensor"),
        (dict.fromkeys, "a key for each sample"),
        (in_batches(lambda ids: {"loss": 0.5}), "has 2 predictions under 'loss'"),
        (lambda ids: [], "has 0 predictions"),
    ],
)
def test_what_is_not_a_prediction_for_each_sample_is_named(form, cause):
    with pytest.raises(XlaMagicsError, match=cause):
        gathered(form)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_batches_of_columns_come_as_columns_at_any_batch_size(size):
    assert gathered(in_batches(columns, size))["score"].tolist() == [*range(7)]
    pairs = in_batches(lambda ids: (torch.tensor(ids), np.array(ids) * 2), size)
    predictions, labels = gathered(pairs)
    assert predictions.tolist() == [*range(7)] and labels.tolist() == [*range(0, 14, 2)]


def test_a_list_of_keys_and_predictions_stays_one():
    result = gathered(lambda ids: [(f"s{i}", torch.tensor([i])) for i in ids])
    assert [(key, value.item()) for key, value in result] == [(f"s{i}", i) for i in range(7)]
