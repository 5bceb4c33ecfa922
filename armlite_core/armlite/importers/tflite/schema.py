"""The tables of the TFLite and Circle schemas that the importer reads. A test holds them against the published ones.

Each lists all its fields in slot order, as `name:type` or `name:type=default`. `-name` is a field that has no bearing
on results or that repeats what the tensors say, and `_` a deprecated one.
A type is a `struct` code, `s` for a string, `*` for a union's value or the name of a table; `[` makes a vector of it.
"""

_ACTIVATION = "fused_activation_function:b"
_ASYMMETRIC = "asymmetric_quantize_inputs:?"
_BIAS = "-quantized_bias_type"  # the width of the sums, which are exact here
_STRIDES = "padding:b stride_w:i stride_h:i"
_DILATIONS = "dilation_w_factor:i=1 dilation_h_factor:i=1"
_LSTM = f"{_ACTIVATION} cell_clip:f proj_clip:f"

STRUCTURE = {
    "Model": "version:I operator_codes:[OperatorCode subgraphs:[SubGraph description:s buffers:[Buffer "
    "-metadata_buffer metadata:[Metadata signature_defs:[SignatureDef -external_buffer_groups -external_buffers",
    "Metadata": "name:s buffer:I",
    "OperatorCode": "deprecated_builtin_code:b custom_code:s -version builtin_code:i",
    "SubGraph": "tensors:[Tensor inputs:[i outputs:[i operators:[Operator -name -debug_metadata_index",
    "Buffer": "data:[B offset:Q size:Q",
    "SignatureDef": "inputs:[TensorMap outputs:[TensorMap signature_key:s _ subgraph_index:I",
    "TensorMap": "name:s tensor_index:I",
    "Operator": "opcode_index:I inputs:[i outputs:[i builtin_options_type:B builtin_options:* custom_options:[B "
    "-custom_options_format -mutating_variable_inputs intermediates:[i large_custom_options_offset:Q "
    "large_custom_options_size:Q builtin_options_2_type:B builtin_options_2:* -debug_metadata_index",
    "Tensor": "shape:[i type:b buffer:I name:s quantization:QuantizationParameters is_variable:? "
    "sparsity:SparsityParameters shape_signature:[i has_rank:? -variant_tensors external_buffer:I",
    "QuantizationParameters": "-min -max scale:[f zero_point:[q details_type:B details:* quantized_dimension:i",
    "BlockwiseQuantization": "scales:i zero_points:i block_size:i block_shape:[i",
    "SparsityParameters": "traversal_order:[i block_map:[i dim_metadata:[DimensionMetadata",
    "DimensionMetadata": "format:b dense_size:i array_segments_type:B array_segments:* array_indices_type:B "
    "array_indices:*",
    "Int32Vector": "values:[i",
    "Uint16Vector": "values:[H",
    "Uint8Vector": "values:[B",
}
# Circle's tensors and subgraphs differ at their ends.
STRUCTURE["CircleSubGraph"] = STRUCTURE["SubGraph"].replace("-name", "-name data_format:b")
STRUCTURE["CircleTensor"] = STRUCTURE["Tensor"].replace("external_buffer:I", "compression_type:b")

METADATA = {
    "ModelMetadata": "name:s description:s version:s subgraph_metadata:[SubGraphMetadata author:s license:s",
    "SubGraphMetadata": "-name -description input_tensor_metadata:[TensorMetadata "
    "output_tensor_metadata:[TensorMetadata",
    "TensorMetadata": "name:s -description -dimension_names -content process_units:[ProcessUnit -stats "
    "associated_files:[AssociatedFile",
    "ProcessUnit": "options_type:B options:*",
    "NormalizationOptions": "mean:[f std:[f",
    "AssociatedFile": "name:s -description type:b",
}
"""From the schema of the embedded metadata, each up to the last field that is read."""

SECOND_UNION = 256
"""Added to the numbers of `builtin_options_2`, to tell them from those of `builtin_options`."""

# Each table of options, with its number in the union and its fields.
OPTIONS = {
    "Conv2D": (1, f"{_STRIDES} {_ACTIVATION} {_DILATIONS} {_BIAS}"),
    "DepthwiseConv2D": (2, f"{_STRIDES} -depth_multiplier {_ACTIVATION} {_DILATIONS}"),
    "Pool2D": (5, f"{_STRIDES} filter_width:i filter_height:i {_ACTIVATION}"),
    "SVDF": (6, f"rank:i {_ACTIVATION} {_ASYMMETRIC}"),
    "RNN": (7, f"{_ACTIVATION} {_ASYMMETRIC}"),
    "FullyConnected": (8, f"{_ACTIVATION} weights_format:b keep_num_dims:? {_ASYMMETRIC} {_BIAS} quant_spec:[B"),
    "Softmax": (9, "beta:f"),
    "Concatenation": (10, f"axis:i {_ACTIVATION}"),
    "Add": (11, f"{_ACTIVATION} -pot_scale_int16"),
    "L2Norm": (12, _ACTIVATION),
    "LocalResponseNormalization": (13, "radius:i bias:f alpha:f beta:f"),
    "LSTM": (14, f"{_LSTM} kernel_type:b {_ASYMMETRIC}"),
    "ResizeBilinear": (15, "_ _ align_corners:? half_pixel_centers:?"),
    "Reshape": (17, "new_shape:[i"),
    "SpaceToDepth": (19, "block_size:i"),
    "Mul": (21, _ACTIVATION),
    "Gather": (23, "axis:i batch_dims:i"),
    "Reducer": (27, "keep_dims:?"),
    "Sub": (28, f"{_ACTIVATION} -pot_scale_int16"),
    "Div": (29, _ACTIVATION),
    "Squeeze": (30, "squeeze_dims:[i"),
    "SequenceRNN": (31, f"time_major:? {_ACTIVATION} {_ASYMMETRIC}"),
    "StridedSlice": (32, "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"),
    "TransposeConv": (49, f"{_STRIDES} {_ACTIVATION} {_BIAS}"),
    "FakeQuant": (58, "min:f max:f num_bits:i narrow_range:?"),
    "Pack": (59, "-values_count axis:i"),
    "OneHot": (61, "axis:i"),
    "Unpack": (64, "-num axis:i"),
    "BidirectionalSequenceLSTM": (69, f"{_LSTM} merge_outputs:? time_major:?=1 {_ASYMMETRIC}"),
    "BidirectionalSequenceRNN": (70, f"time_major:? {_ACTIVATION} merge_outputs:? {_ASYMMETRIC}"),
    "UnidirectionalSequenceLSTM": (71, f"{_LSTM} time_major:? {_ASYMMETRIC} diagonal_recurrent_tensors:?"),
    "ResizeNearestNeighbor": (74, "align_corners:? half_pixel_centers:?"),
    "LeakyRelu": (75, "alpha:f"),
    "MirrorPad": (77, "mode:b"),
    "ReverseSequence": (87, "seq_dim:i batch_dim:i"),
    "If": (92, "then_subgraph_index:i else_subgraph_index:i"),
    "While": (93, "cond_subgraph_index:i body_subgraph_index:i"),
    "DepthToSpace": (94, "block_size:i"),
    "BatchMatMul": (101, f"adj_x:? adj_y:? {_ASYMMETRIC}"),
    "Cumsum": (102, "exclusive:? reverse:?"),
    "CallOnce": (103, "init_subgraph_index:i"),
    "Conv3D": (106, f"padding:b stride_d:i stride_w:i stride_h:i {_ACTIVATION} dilation_d_factor:i=1 {_DILATIONS}"),
    "VarHandle": (111, "container:s shared_name:s"),
    "Random": (114, "seed:q seed2:q"),
    "Bucketize": (115, "boundaries:[f"),
    "Gelu": (116, "approximate:?"),
    "StablehloScatter": (
        SECOND_UNION + 7,
        "-indices_are_sorted update_window_dims:[q inserted_window_dims:[q scatter_dims_to_operand_dims:[q "
        "index_vector_dim:q -unique_indices update_computation_subgraph_index:i",
    ),
    "StablehloPad": (SECOND_UNION + 10, "edge_padding_low:[q edge_padding_high:[q interior_padding:[q"),
    "StablehloReduceWindow": (
        SECOND_UNION + 13,
        "window_dimensions:[q window_strides:[q base_dilations:[q window_dilations:[q padding:[q body_subgraph_index:i",
    ),
    "StablehloGather": (
        SECOND_UNION + 16,
        "offset_dims:[q collapsed_slice_dims:[q start_index_map:[q index_vector_dim:q slice_sizes:[q "
        "-indices_are_sorted",
    ),
    "StablehloRngBitGenerator": (SECOND_UNION + 19, "algorithm:b"),
    "ReduceWindow": (SECOND_UNION + 20, "reduce_function:i"),
    "StableHLOComposite": (
        SECOND_UNION + 21,
        "-name decomposition_subgraph_index:i -composite_attributes -composite_attributes_format -version",
    ),
    "StablehloCase": (SECOND_UNION + 23, "branch_subgraph_indices:[i"),
    # Circle's own
    "RoPE": (249, "mode:i"),
    "RmsNorm": (250, "epsilon:f"),
    "GRU": (251, f"{_ACTIVATION} return_sequences:? time_major:?"),
    "InstanceNorm": (254, f"epsilon:f {_ACTIVATION}"),
}

TABLES = STRUCTURE | {f"{name}Options": fields for name, (_, fields) in OPTIONS.items()}


def _numbered(names: str, first: int = 0) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


# Circle adds negative numbers to both lists.
TYPES = _numbered("""
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
    uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
""")
CIRCLE_TYPES = _numbered("mxint8 mxfp4 ggml_q8_1 ggml_q8_0 ggml_q4_1 ggml_q4_0 uint4", -7)

# The union of a quantisation's `details`, whose numbers differ between the two.
DETAILS = _numbered("CustomQuantization BlockwiseQuantization MultiAxisQuantization", 1)
CIRCLE_DETAILS = _numbered("CustomQuantization MXQuantization BlockwiseQuantization", 1)

BUILTINS = _numbered("""
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION
    LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE
    EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR
    ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE
    RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND
    COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE
    HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE
    BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1
    UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE
    STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER
    STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE
    STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
    STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT
    STABLEHLO_CASE
""")
CIRCLE_BUILTINS = _numbered("ATTENTION RUN_MODEL ROPE RMS_NORM GRU BCQ_GATHER BCQ_FULLY_CONNECTED INSTANCE_NORM", -9)
