"""The main job, once, on two real cores: train, fail, go on, and bring the model back."""

TRAIN = """
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
sampler = DistributedSampler(data, world_size, rank, shuffle=False)
for x, y in pl.MpDeviceLoader(DataLoader(data, 4, sampler=sampler), device):
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    xm.optimizer_step(optimizer)
"""


def test_two_cores_train_as_one_process_does(nb):
    nb.run("""
        import copy
        data, model = TensorDataset(torch.randn(64, 6), torch.randn(64, 1)), nn.Linear(6, 1)
        alone = copy.deepcopy(model)
        optimizer = torch.optim.SGD(alone.parameters(), lr=0.1)
        for x, y in [*DataLoader(data, 8)] * 2:
            optimizer.zero_grad()
            F.mse_loss(alone(x), y).backward()
            optimizer.step()
    """)
    assert "2 cores (CPU rehearsal)" in nb.step(TRAIN, "# the first epoch").stdout
    assert "ZeroDivisionError on all 2 cores" in nb.failing_step("1 / 0").error
    assert "8 steps" in nb.step(TRAIN).stdout
    nb.run("torch.testing.assert_close(model.state_dict(), alone.state_dict())")
    nb.run("%tpu_pull model  # trained")
    nb.run("torch.testing.assert_close(model.state_dict(), alone.state_dict())")
