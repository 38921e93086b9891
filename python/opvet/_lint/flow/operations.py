"""The names of torch's operations, by what they do to memory."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _words(
    "data detach from_numpy numpy squeeze unflatten unsqueeze view view_as view_as_complex "
    "view_as_real"
)
STRIDED_VIEWS = _words(
    "T as_strided broadcast_to diagonal expand expand_as mT moveaxis movedim narrow permute select "
    "swapaxes swapdims t transpose unfold"
)
# They give a tuple of views.
SPLITS = _words("chunk split split_with_sizes tensor_split unbind")
# These copy a strided view, and return a dense tensor as it is.
DENSE_VIEWS = _words("contiguous flatten ravel reshape reshape_as")
CONVERSIONS = _words("bfloat16 double float half to type_as")
# The result is one tensor. Some may return their input, which the linter then does not notice.
NEW_BY_METHOD = _words(
    "abs acos add addbmm addcdiv addcmul addmm addmv amax amin asin atan atan2 baddbmm bmm ceil "
    "clamp clamp_max clamp_min clip clone conj cos cosh cross cumprod cumsum diag diag_embed div "
    "divide dot erf erfc exp exp2 expm1 flip floor fmod gather index_add index_copy index_fill "
    "index_put index_select inverse kron lerp log log10 log1p log2 log_softmax logaddexp "
    "logsumexp masked_fill masked_scatter masked_select matmul maximum mean minimum mm mul "
    "multiply mv nan_to_num nansum neg negative new_empty new_full new_ones new_tensor new_zeros "
    "norm outer pow prod reciprocal relu remainder repeat repeat_interleave roll round rsqrt "
    "scatter scatter_add scatter_reduce sgn sigmoid sign sin sinh softmax sqrt square std sub "
    "subtract sum sum_to_size take take_along_dim tan tanh tile trace tril triu true_divide trunc "
    "var where"
)
NEW_BY_FUNCTION = NEW_BY_METHOD | _words(
    "arange cat concat concatenate conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d dropout einsum elu embedding empty empty_like empty_strided eye full "
    "full_like gelu hardsigmoid hardswish hardtanh hstack layer_norm leaky_relu linear linspace "
    "logsigmoid mish ones ones_like pad rand rand_like randn randn_like silu softplus stack "
    "tensor tensordot vstack zeros zeros_like"
)
# Sets, patterns, layers, process groups and such have methods of these names too.
COMMON_NAMES = _words("add gather norm repeat scatter sub take trace where")
INTEGER_TENSORS = _words("IntTensor LongTensor argmax argmin argsort bool byte int long")
INTEGER_TYPES = _words("bool int int8 int16 int32 int64 long uint8")
# Only a tensor has these.
TENSOR_ATTRIBUTES = _words("data_ptr dim is_contiguous is_cuda numel requires_grad shape stride")
# They end in an underscore, and leave the elements as they are.
NOT_WRITES = _words(
    "as_strided_ detach_ rename_ requires_grad_ resize_ set_ share_memory_ squeeze_ swapaxes_ "
    "swapdims_ t_ transpose_ unsqueeze_"
)
# They write to their first argument.
COLLECTIVES = _words(
    "all_gather_into_tensor all_reduce all_to_all_single broadcast recv reduce_scatter_tensor"
)
