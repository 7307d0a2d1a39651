"""Pretrain GPT models as PaddlePaddle static graphs."""
