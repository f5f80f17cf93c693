import torch

import lazytpu


def test_a_flat_storage_is_read_and_written_in_its_own_shape():
    def fill(bucket):
        for start in (8, 40):
            bucket[start : start + 24].view(3, 8).add_(bucket[:8])
        return bucket

    bucket = fill(torch.arange(80.0).to("lazytpu"))
    lazytpu.mark_step()
    assert "10x8" not in lazytpu.last_graph().stablehlo()
    assert torch.equal(bucket.cpu(), fill(torch.arange(80.0)))
