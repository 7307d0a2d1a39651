"""Peephole rewrites that swap runs of stock ops for the fused CPU ops of csrc/kernels/bind/fused.cc."""

from gpt_static.backend import kernels
from gpt_static.backend.fusion import attention, casts, gradients, head, linear, optimizer
from gpt_static.backend.fusion.rewriter import Rewriter, Rule
from gpt_static.backend.graph import Program, editing

# Each rule is offered every op of one name, and leaves alone what it does not recognize.
# Attention comes before the gradient rules, whose in-place ops it would take for writers of its output. Casts come
# after the rules whose patterns have casts in them.
_RULES: tuple[tuple[str, Rule], ...] = (
    ("pd_op.add", linear.matmul_bias),
    ("pd_op.flash_attn", attention.packed_attention),
    ("pd_op.matmul", gradients.weight_gradient),
    ("pd_op.sum", gradients.bias_gradient),
    ("pd_op.embedding_grad", gradients.embedding_gradient),
    ("pd_op.layer_norm_grad", gradients.layer_norm_gradient),
    ("pd_op.cross_entropy_with_softmax", head.vocabulary_head),
    ("pd_op.cast", casts.wide_matmul),
    ("pd_op.cast", casts.store_cast),
    ("pd_op.adamw_", optimizer.scaled_adamw),
)


def fuse(program: Program) -> None:
    """Rewrite `program`, whose ops run strictly in order. Only rounding changes, and no work moves between jobs."""
    kernels.load_kernels()
    with editing(program):
        for name, rule in _RULES:
            rewriter = Rewriter(program)
            for op in rewriter.ops:
                if op.name() == name:
                    rule(rewriter, op)
            rewriter.finish()
