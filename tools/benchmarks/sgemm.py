"""Multiply large fp32 matrices for ever, with our kernel: the rate that no training step can pass."""

import itertools

SIZE = 1536
FLOPS = 2 * SIZE**3


def main() -> None:
    from gpt_static.backend import kernels, process

    process.start_paddle()
    kernels.load_kernels()
    import paddle

    a, b = paddle.rand([SIZE, SIZE]), paddle.rand([SIZE, SIZE])
    for step in itertools.count(1):
        paddle.matmul(a, b)
        print(f"global step {step}", flush=True)


if __name__ == "__main__":
    main()
