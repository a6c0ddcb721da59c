#include "tests/unit/runtime/cases.h"

#define XY "x input float 3x5x16; y input float 3x5x16; "
#define UNARY(op)                                                                                                      \
    {                                                                                                                  \
        "map", "x input float 7x9; y " op " x"                                                                         \
    }
#define OF_POSITIVE(op)                                                                                                \
    {                                                                                                                  \
        "map", "x input float 4x8 0.25,1.5,3,0.75,9; y " op " x"                                                       \
    }
#define BINARY(op)                                                                                                     \
    {                                                                                                                  \
        "map", "x input float 3x1x16; y input float 5x16; z " op " x y"                                                \
    }
/* A broadcast is large enough for the device. */
#define INTEGERS "a input int32 200x1 7,-7,0,9,-300; b input int32 200 2,-2,-1,5; c Add a b; "
#define OF_INTEGERS(op)                                                                                                \
    {                                                                                                                  \
        "map", "a input int64 200x1 7,-7,0,9,-300; b input int64 200 2,-2,-1,5; c " op " a b"                          \
    }
#define IMAGE "x input float 2x4x7x9; "
#define GRID(attributes)                                                                                               \
    {                                                                                                                  \
        "grid_sample", IMAGE "g input float 2x3x5x2 -1.75,0.3125,0.96875,-0.59375,1.40625,0.09375,-0.90625; y "        \
                             "GridSample x g " attributes                                                              \
    }
#define REDUCE(op)                                                                                                     \
    {                                                                                                                  \
        "reduce", "x input float 3x5x72; a constant int64 1 -1; y " op " x a"                                          \
    }

/* RMS norm, gated MLP, residual, and the next norm. */
#define MLP(rows)                                                                                                      \
    "x input float 1x" rows "x72; s constant float 72; g constant float 72x136; u constant float 72x136; "             \
    "d constant float 136x72; n RMSNormalization x s; a MatMul n g; b MatMul n u; c Sigmoid a; e Mul a c; "            \
    "f Mul e b; h MatMul f d; y,-,-,sum ms.SkipSimplifiedLayerNormalization h x s"
#define LINEAR(rows, depth, columns)                                                                                   \
    "x input float " rows "x" depth "; w constant float " depth "x" columns "; b constant float " columns              \
    "; p MatMul x w; q Add p b; "
#define NORMED(rows, depth, columns)                                                                                   \
    "x input float " rows "x" depth "; w constant float " depth "x" columns "; b constant float " columns              \
    "; s constant float " columns "; r input float " rows "x" columns                                                  \
    "; n Neg r; p MatMul x w; y,-,-,sum ms.SkipLayerNormalization p n s b s"
#define GATED(rows, depth, columns, activation)                                                                        \
    LINEAR(rows, depth, columns)                                                                                       \
    "u constant float " depth "x" columns "; c constant float " columns "; a " activation " q; "                       \
    "m MatMul x u; n Add m c; y Mul a n"

#define SCALES(name, shape) name " constant float " shape " 0.015625,0.0078125,-0.01171875,0.0234375,0.00390625; "
/* Of depth 200 and with 45 columns. */
#define BY_NIBBLES(result, source)                                                                                     \
    "w constant uint8 45x7x16; " SCALES("k", "45x7") result " ms.MatMulNBits " source " w k K=200 N=45 "               \
                                                            "block_size=32; "
#define CODED_MLP(rows)                                                                                                \
    "x input float " rows "x200; s constant float 200; n RMSNormalization x s; " BY_NIBBLES("g", "n")                  \
        BY_NIBBLES("u", "n") "c Sigmoid g; e Mul g c; y Mul e u"
/* Of depth 520 and with 264 columns, which are whole vectors but no whole tiles. */
#define BY_MORE_NIBBLES(result)                                                                                        \
    "w constant uint8 264x17x16; " SCALES("k", "264x17") result " ms.MatMulNBits x w k K=520 N=264 block_size=32; "
#define BY_BYTES(rows)                                                                                                 \
    "x input float32 " rows "x72; w constant int8 72x50; s constant float32 50; z constant int8 50; b constant "       \
    "float32 50; p ms.DynamicQuantizeMatMul x w s z b; y Relu p"
#define ROUTED(tokens) "x input float " tokens "x64; l input float " tokens "x6; "

#define CROSSED(first, second) "x input float " first "; y input float " second "; "
#define CROSSED_SUM                                                                                                    \
    "k constant float scalar 4; a GatherElements x e axis=-1; b GatherElements y f axis=2; t Transpose b perm=0,2,1; " \
    "c Div a k; d Mul k t; z Add c d"

#define EMBEDDINGS                                                                                                     \
    "w constant float 50x24; p constant float 9x24; s constant float 24; i input int64 2x7 3,49,-1,0,8; "              \
    "j input int32 7 0,1,2,3,4,5,6; a Gather w i; b Gather p j; c Gather w j; d Add a b; e Add d c; n "                \
    "LayerNormalization e s s; "

#define GROUPED(tokens, past)                                                                                          \
    "x input float 2x" tokens "x256; k input float 2x2x" past "x32; v input float 2x2x" past "x32; "                   \
    "cos constant float 99x16; sin constant float 99x16; "
#define GROUPED_HEADS " num_heads=4 kv_num_heads=2 do_rotary=1"
/* An RMS norm on each of two query heads and one key head. */
#define NORMED_HEADS(tokens, size, twice, last_slot)                                                                   \
    "q input float 2x" tokens "x2x" size "; k input float 2x" tokens "x1x" size "; v input float 2x" tokens "x" size   \
    "; s constant float " size "; r constant float " size                                                              \
    "; a RMSNormalization q s; b RMSNormalization k r epsilon=0.25; "                                                  \
    "w constant int64 3 0,0," twice "; u constant int64 3 0,0," size "; c Reshape a w; d Reshape b u; "                \
    "n input int32 2 " last_slot "; t input int32 scalar " tokens                                                      \
    "; cos constant float 200x8; sin constant float 200x8; "
#define NORMED_GROUP " num_heads=2 kv_num_heads=1"
#define QKV "q input float 2x5x64; k input float 2x5x64; v input float 2x5x64; "
/* Row 0 is padded on the left, and row 1 wholly. With a power of two as the scale, all sides round the same sums. */
#define PADDED(term) "m input float 2x1x1x5 " term "," term ",0,0,0," term "," term "," term "," term "," term "; "
#define PADDED_KEYS "m input int32 2x5 0,0,1,1,1,0,0,0,0,0; "
#define STANDARD " q_num_heads=2 kv_num_heads=2 scale=0.25"
#define MULTI_HEAD " num_heads=2 scale=0.25"
#define MANY_QKV "q input float 2x150x64; k input float 2x150x64; v input float 2x150x64; "
#define HIDDEN_BY(term)                                                                                                \
    {"attention", QKV PADDED(term) "y Attention q k v m" STANDARD},                                                    \
        {"attention", QKV PADDED(term) "y Attention q k v m is_causal=1" STANDARD},                                    \
        {"attention", QKV "m input float 5 0,0," term "," term "," term                                                \
                          "; y Attention q k v m is_causal=1 left_window_size=1" STANDARD},                            \
        {"attention", MANY_QKV "m input float 2x1x150x1 0," term                                                       \
                               ",0; e constant int64 4 2,1,150,150; b Expand m e; y Attention q k v b" STANDARD},      \
    {                                                                                                                  \
        "attention", MANY_QKV "m input float 2x1x150x150 " term "; y Attention q k v m is_causal=1" STANDARD           \
    }
/* As a fused file has them where values are smaller than keys. */
#define STORED_KEYS(by_head)                                                                                           \
    by_head "; q input float 2x5x96; b input float 1x1x5x9; s constant int64 3 0,0,-1; "                               \
            "kt Transpose k perm=0,2,1,3; kr Reshape kt s; vt Transpose v perm=0,2,1,3; vr Reshape vt s; "
#define CAUSAL_BY_NOTE "ms.MultiHeadAttention q kr vr - - b num_heads=2 @onnx_fuse.bias_is_window=2147483647,0"
#define FILTERED_BY(value)                                                                                             \
    {"map attention",                                                                                                  \
     QKV PADDED_KEYS "y ms.MultiHeadAttention q k v - m unidirectional=1 mask_filter_value=" value MULTI_HEAD},        \
        {"map attention", QKV PADDED_KEYS                                                                              \
         "b input float 1x2x5x5; y ms.MultiHeadAttention q k v - m b mask_filter_value=" value MULTI_HEAD},            \
    {                                                                                                                  \
        "attention",                                                                                                   \
            QKV "m input int32 4 5,0,2,0; y ms.MultiHeadAttention q k v - m unidirectional=1 mask_filter_value=" value \
                MULTI_HEAD                                                                                             \
    }
#define PACKED "o input int32 3x9 0; c input int32 4 0,9,9,13; "

const OperatorCase operator_cases[] = {
    UNARY("Neg"),
    UNARY("Abs"),
    UNARY("Relu"),
    UNARY("Exp"),
    UNARY("Cos"),
    UNARY("Sin"),
    UNARY("Tanh"),
    UNARY("Erf"),
    UNARY("Floor"),
    UNARY("Ceil"),
    UNARY("Sigmoid"),
    UNARY("Softplus"),
    UNARY("LeakyRelu"),
    UNARY("Gelu"),
    UNARY("ms.FastGelu"),
    UNARY("ms.QuickGelu"),
    UNARY("Tan"),
    UNARY("Cosh"),
    UNARY("Sinh"),
    UNARY("Acos"),
    UNARY("Asin"),
    UNARY("Atan"),
    UNARY("Asinh"),
    UNARY("Round"),
    UNARY("Sign"),
    UNARY("Mish"),
    UNARY("Softsign"),
    UNARY("HardSwish"),
    UNARY("HardSigmoid"),
    UNARY("Elu"),
    UNARY("Selu"),
    UNARY("Celu"),
    UNARY("Shrink"),
    {"map", "x input float 9 1,1.5,20; y Acosh x"},
    {"map", "x input float 9 -0.75,0.125,0.5; y Atanh x"},
    {"map", "x input float 7x9; y ThresholdedRelu x alpha=0.25"},
    {"map", "x input float 8 inf,1,-inf,nan; y IsInf x detect_negative=0"},
    {"map", "x input float 3x5x16; s constant float 16; y PRelu x s"},
    {"map", XY "z Mean x y x"},
    {"map", "x input float 8 5.5,-5.5,0.25; y input float 8 2,2,-2,-2; z Mod x y fmod=1"},
    OF_INTEGERS("Div"),
    OF_INTEGERS("Mod"),
    OF_INTEGERS("BitwiseAnd"),
    OF_INTEGERS("BitwiseOr"),
    OF_INTEGERS("BitwiseXor"),
    {"map", "a input int64 200x1 7,-7,9; b input int64 200 2,-2,-1; c Mod a b fmod=1"},
    {"map", "a input uint8 200x1 7,200; b input uint8 200 0,2,9; c BitShift a b direction='LEFT'"},
    {"map", "a input uint8 200x1 7,200; b input uint8 200 0,2,9; c BitShift a b direction='RIGHT'"},
    {"map map map", INTEGERS "d BitwiseNot c; e Sign d"},
    OF_POSITIVE("Sqrt"),
    OF_POSITIVE("Log"),
    OF_POSITIVE("Reciprocal"),
    BINARY("Add"),
    BINARY("Sub"),
    BINARY("Mul"),
    BINARY("Min"),
    BINARY("Max"),
    BINARY("Less"),
    BINARY("GreaterOrEqual"),
    BINARY("Equal"),
    {"map", "x input float 9; y input float 9 2,-4,0.5; z Div x y"},
    {"map", "x input float 5 0.5,2; y input float 5 2,3,0.5; z Pow x y"},
    {"map", "x input float 8 nan,1,-inf; y IsNaN x"},
    {"map", "x input float 33; a constant float scalar -0.5; b constant float scalar 0.25; y Clip x a b"},
    {"map", XY "c input bool 5x1 1,0; z Where c x y"},
    {"map", XY "z Sum x y x"},
    {"map", "x input float 16 -2.5,3.75,0; y Cast x to=7"},
    {"map map", "x input float 16 -2.5,3.75,0; y Cast x to=6; k constant int32 scalar 7; z Mul y k"},
    {"map map map", XY "a Less x y; b Not a; c Cast b to=float"},
    {"map", "a input int64 200x1 1,5,9; b input int64 1x200 3,5; c LessOrEqual a b"},
    {"map", XY "w constant float 16; a Mul x w; b Tanh a; c Sub y b; d Cast c to=1; e Sigmoid d"},

    {"map map map", XY "n Neg x; t Transpose n perm=2,0,1; u Transpose y perm=2,0,1; z Concat t u axis=1"},
    {"map map", XY "a Neg x; s constant int64 1 -1; e constant int64 1 -99; z Slice a s e s s"},
    {"map", XY "r constant int64 3 2,1,3; z Tile x r"},
    {"map", "x input float 2x5x7; k constant int64 scalar 1; y Trilu x k upper=0"},
    {"gather", "w constant float 11x24; i input int64 2x3 0,10,-1,4; y Gather w i"},
    {"gather", "x input float 3x7x5; i input int32 4 6,0,-7; y Gather x i axis=1"},
    {"index", XY "i input int64 3x2 2,4,0,-1; z GatherND x i"},
    {"index", XY "i input int64 3x2x1 2,4,0,-1,1; z GatherND x i batch_dims=1"},
    {"index", XY "i input int64 2x7x3 4,0,-2,1; z GatherElements x i axis=1"},
    {"index", "x input float 19x5x7; i input int32 1x5x6 6,0,-2,1; s constant int64 3 19,5,6; e Expand i s; z "
              "GatherElements x e axis=2"},
    {"crossed", CROSSED("19x70x24", "19x131x9") "i input int64 70x131 0,23,-24,7,5; j input int32 1x131x70 8,-1,0,3; "
                                                "s constant int64 3 19,1,1; e Expand i s; f Expand j s; " CROSSED_SUM},
    {"crossed",
     CROSSED(
         "2x3x9x4",
         "2x3x5x9") "e input int64 2x3x7x5 0,3,-4,2; f input int64 2x3x5x7 8,-1,0,3,1; "
                    "a GatherElements x e axis=3; b GatherElements y f axis=3; t Transpose b perm=0,1,3,2; z Add t a"},
    {"map crossed", CROSSED("2x7x4", "1x1x9") "e input int64 2x7x5 0,3,-4,2; f input int64 1x1x1 8; " CROSSED_SUM},
    {"top index", XY "i ArgMax x axis=1; z GatherElements y i axis=1"},
    {"map index", XY "i input int64 2x2 2,4,0,1; u input float 2x16; z ScatterND x i u"},
    {"map index", XY "i input int64 3x2x16 4,0,-2; u input float 3x2x16; z ScatterElements x i u axis=1"},
    {"map map index map", XY "i input int64 3x5x16 4,0,4; z ScatterElements x i y axis=1 reduction='add'"},
    {"map map index map", XY "i input int64 3x5x16 4,0,4; z ScatterElements x i y axis=1 reduction='max'"},
    {"map map index map", XY "i input int64 3x1 2,0,2; z ScatterND x i y reduction='mul'"},
    {"map index", XY "u input float 3x2x16; p input int64 3 0,3,1; z TensorScatter x u p"},
    {"map index", XY "u input float 3x2x16; p input int64 3 4,8,1; z TensorScatter x u p mode='circular'"},
    {"top map map map", XY "i ArgMin x; d constant int64 scalar 3; v constant float 2 -1,2; z OneHot i d v axis=1"},
    {"map map map", "i input int64 5 2,-1,0,7,-3; d constant int64 scalar 3; v constant float 2 -1,2; z OneHot i d v"},
    {"map", "x input float 2x8x3x5; y DepthToSpace x blocksize=2"},
    {"map", "x input float 2x8x3x4; y DepthToSpace x blocksize=2 mode='CRD'"},
    {"map", "x input float 2x3x4x6; y SpaceToDepth x blocksize=2"},
    {"map", "x input float 3x48x19; t Transpose x perm=0,2,1; y input float 19x48; z Sub t y"},
    {"map", "x input float 19x31x67; y input float 31x1; z Mul x y"},
    {"map", "x input float 3x201x77; t Transpose x perm=0,2,1; z Neg t"},
    {"map", "x input float 1030x1024; y input float 1030x1; c input bool 1024 1,0,0; z Where c x y"},
    {"map", "x input float 1024x1030; t Transpose x; y input float 1024; z Add t y"},
    {"map map", "x input float 6 inf,-inf,0.5,2; b constant float scalar 1; c Clip x - b; y IsInf c"},
    {"map reduce", "x input float 9x16; w constant float 16; l Less x w; n Not l; c Cast n to=7; a constant int64 1 1; "
                   "y ReduceSum c a"},
    {"map", "x input float 24x3x19; t Transpose x perm=2,1,0; z Neg t"},

    {"map map", IMAGE "p constant int64 8 0,0,2,-1,0,1,-3,4; v constant float scalar 0.5; y Pad x p v"},
    {"index index", IMAGE "p constant int64 8 0,0,2,-1,0,0,3,4; y Pad x p mode='reflect'"},
    {"index", IMAGE "p constant int64 8 0,0,0,3,0,0,0,1; y Pad x p mode='edge'"},
    {"resample resample", IMAGE "y MaxPool x kernel_shape=3,2 strides=2,2 pads=1,0,1,1 ceil_mode=1"},
    {"resample resample", IMAGE "y AveragePool x kernel_shape=3,3 strides=2,1 pads=1,1,1,1"},
    {"resample resample", IMAGE "y AveragePool x kernel_shape=1,3 dilations=1,2 pads=0,2,0,1 count_include_pad=1"},
    {"index index", IMAGE "s constant float32 4 1,1,2,1.5; y Resize x - s"},
    {"resample resample", IMAGE "s constant int64 4 2,4,12,4; y Resize x - - s mode='cubic' antialias=1"},
    {"resample resample", IMAGE "s constant int64 4 2,4,12,20; y Resize x - - s mode='linear'"},
    GRID("mode='linear'"),
    GRID("mode='nearest' padding_mode='border'"),
    GRID("mode='cubic' padding_mode='reflection' align_corners=1"),
    {"grid_sample", "x input float 2x2x3x4x5; g input float 2x2x2x3x3; y GridSample x g padding_mode='reflection'"},

    {"gather", "x input float 3x8; o input int32 2x3 1,2,5,0,3,4; y ms.RestorePadding x o"},

    REDUCE("ReduceSum"),
    REDUCE("ReduceMean"),
    REDUCE("ReduceMax"),
    REDUCE("ReduceMin"),
    REDUCE("ReduceL1"),
    REDUCE("ReduceL2"),
    REDUCE("ReduceSumSquare"),
    {"reduce", "x input float 3x5x7x2; a constant int64 2 1,2; y ReduceSum x a keepdims=0"},
    {"map reduce", "x input float 3x5x7x2; a constant int64 2 0,2; y ReduceMean x a"},
    {"reduce reduce", "x input float 3x9001; a constant int64 1 1; y ReduceL2 x a"},
    {"reduce reduce", "x input float 3x300x5; a constant int64 1 1; y ReduceMean x a"},
    {"map reduce reduce", INTEGERS "y ReduceMax c"},
    {"map reduce", INTEGERS "i constant int64 1 1; y ReduceSum c i"},
    {"map reduce", XY "l Less x y; a constant int64 1 0; z ReduceMin l a"},
    {"reduce", "x input float 5x3; a constant int64 1 1; y ReduceProd x a"},
    {"reduce", "x input float 5x3 0.5,2,7,1; a constant int64 1 1; y ReduceLogSum x a"},
    {"reduce reduce map", "x input float 3x2 200,199,-inf,-inf,0,1; a constant int64 1 1; y ReduceLogSumExp x a"},
    {"reduce", IMAGE "y GlobalAveragePool x"},
    {"reduce", IMAGE "y GlobalMaxPool x"},
    {"softmax", "x input float 9x1001; y Softmax x"},
    {"softmax", "x input float 9x520; y Softmax x"},
    {"softmax", XY "z LogSoftmax x axis=1"},
    {"scan", "x input float 3x77; a constant int64 scalar -1; y CumSum x a"},
    {"scan", XY "a constant int64 scalar 1; z CumSum x a exclusive=1 reverse=1"},
    {"map scan", INTEGERS "i constant int64 scalar 1; y CumSum c i exclusive=1"},
    {"top", "x input float 5x2500; k constant int64 1 20; v,i TopK x k"},
    {"top", XY "k constant int64 1 5; v,i TopK x k axis=1 largest=0"},
    {"top", "x input float 3x4 1,nan,1,0,2,2,-1,2,0,-0,0,-1; y ArgMax x axis=1 select_last_index=1"},
    {"map top", INTEGERS "y ArgMin c axis=1"},

    {"reduce reduce map map", IMAGE "s constant float 4; b constant float 4; y InstanceNormalization x s b"},
    {"reduce reduce map map", IMAGE "s constant float 4; b constant float 4; y GroupNormalization x s b num_groups=2"},
    {"map map",
     IMAGE "s constant float 4; m constant float 4; v constant float 4 0.5,2,1; y BatchNormalization x s m m v"},
    {"reduce map", XY "z LpNormalization x axis=1"},
    {"reduce reduce map map map map", XY "s constant float 16; z,mean,factor LayerNormalization x s s"},
    {"reduce reduce map map", "x input float 2x17000; s constant float 17000; y RMSNormalization x s"},
    {"norm", "x input float 19x768; s constant float 768; b constant float 768; y LayerNormalization x s b"},
    {"norm", "x input float 515x264; s constant float 264; y LayerNormalization x s s"},
    {"norm", "x input float 3x4100; s constant float 4100; y LayerNormalization x s"},
    {"norm", "x input float 2x16384; s constant float 16384; y RMSNormalization x s"},
    {"map norm", XY "s constant float 16; z LayerNormalization x s axis=1"},
    {"norm", EMBEDDINGS "y Identity n"},
    {"norm",
     EMBEDDINGS "f constant int64 2 -1,24; r Reshape n f; k input int64 11 0,1,2,7,8,9,10,11,12,13,-1; y Gather r k"},
    {"norm", XY "s constant float 16; b constant float 16; z,-,-,sum ms.SkipLayerNormalization x y s b s"},

    {"product", "x input float 2x3x5x16; y input float 2x3x16x7; z MatMul x y"},
    {"product", XY "t Transpose y perm=0,2,1; z MatMul x t"},
    {"product", "x input float 5x9; y input float 3x9x4; z MatMul x y"},
    {"product", "x input float 9; y input float 9; z MatMul x y"},
    {"map", "x input float 200x0; y input float 0x200; z MatMul x y"},
    {"product map",
     "x input float 9x5; y input float 7x9; c input float 7; z Gemm x y c transA=1 transB=1 alpha=0.5 beta=2.0"},
    {"product map", "x input float 2x5x16; w constant float 16x3x8; y Einsum x w equation='btd,dhc->bhtc'"},
    {"map map product map", "q input float 2x5x3x8; k input float 2x7x3x8; y Einsum q k equation='bqhc,bkhc->bhqk'"},
    {"map reduce product map product map", "a input float 4x4x3 1,0.5,3,2,0.25; b input float 4x5 1,2,0.75; c input "
                                           "float 1x2; y Einsum a b c equation='iis,ij,jk->ki'"},
    {"product", LINEAR("37", "40", "56") "y Gelu q"},
    {"product", LINEAR("37", "41", "55") "y Relu q"},
    {"product", LINEAR("3", "41", "55") "y Identity q"},
    {"product map", LINEAR("37", "40", "56") "r input float 1x56; y Add q r"},
    {"product", GATED("37", "40", "56", "Relu")},
    {"product map", GATED("37", "40", "55", "Gelu")},
    {"product", LINEAR("37", "40", "112") "g,u Split q axis=-1 num_outputs=2; a Gelu g; y Mul a u"},
    {"matvec", LINEAR("2", "40", "110") "g,u Split q axis=1 num_outputs=2; s Sigmoid g; a Mul g s; y Mul u a"},
    {"product map", LINEAR("37", "40", "112") "g,u Split q axis=-1 num_outputs=2; a Gelu u; y Mul a g"},
    /* Enough tiles for our own kernel on an H100, with a last round of whole, halved or quartered ones. */
    {"map product", LINEAR("2500", "72", "2312") "r input float 2500x2312; n Neg r; y Add q n"},
    {"product", LINEAR("2500", "136", "2056") "y Relu q"},
    {"product", LINEAR("2100", "200", "2056") "y Gelu q"},
    {"product", "x input float 17000x8; w constant float 8x520; y MatMul x w"},
    {"product", GATED("2100", "72", "1032", "Gelu")},
    {"product",
     "x input float 2500x72; g constant float 72x1096; u constant float 72x1096; a MatMul x g; b MatMul x u; "
     "c Sigmoid a; e Mul a c; y Mul e b"},
    {"map product norm", NORMED("37", "40", "55")},
    {"map matvec norm", NORMED("3", "40", "56")},
    {"matvec", GATED("2", "2056", "1999", "Gelu")},
    {"matvec", GATED("1", "2056", "1999", "Gelu")},
    {"product", LINEAR("3", "1032", "2100") "y Relu q"},
    {"skinny", CODED_MLP("1")},
    {"skinny", CODED_MLP("7"), "norm skinny"},
    {"norm skinny", CODED_MLP("40")},
    {"norm unpack product map", CODED_MLP("150")},
    {"skinny", "x input float 20x520; " BY_MORE_NIBBLES("p") "y Relu p"},
    {"skinny", "x input float 40x520; r input float 40x264; " BY_MORE_NIBBLES("p") "y Add p r", "tiled"},
    {"unpack product",
     "x input float 700x520; " BY_MORE_NIBBLES("g") BY_MORE_NIBBLES("u") "c Sigmoid g; e Mul g c; y Mul e u", "tiled"},
    {"unpack product", "x input float 1300x520; " BY_MORE_NIBBLES("p") "y Relu p"},
    {"product", LINEAR("12", "128", "100") "y Gelu q", "skinny"},
    {"product", LINEAR("20", "128", "100") "y Gelu q"},
    {"product", LINEAR("20", "2048", "2100") "y Relu q", "skinny"},
    {"skinny", "x input float 3x72; w constant int8 72x50; " SCALES("s", "50") "d DequantizeLinear w s; y MatMul x d"},
    {"rounding map skinny", BY_BYTES("5")},
    {"rounding rounding map map map map map map product map",
     "x input float32 2x9x40; w input float32 2x40x17; a,s,z DynamicQuantizeLinear x; b,t,u DynamicQuantizeLinear w; "
     "p MatMulInteger a b z u; f Cast p to=1; y Mul f s"},
    {"rounding map unpack product map", BY_BYTES("300")},
    {"unpack", "w constant uint8 21x48; i input int64 2x3 0,20,-1,8,15,16; " SCALES(
                   "s", "21x3") "z constant uint8 21x2; y ms.GatherBlockQuantized w i s z block_size=32"},
    {"map map", "x input float32 3x5x8; s constant float32 5 0.03125,0.0078125,0.003; z constant int8 5; "
                "q QuantizeLinear x s z; y DequantizeLinear q s z"},
    {"route skinny skinny mix",
     ROUTED("3") "a constant float 6x24x64; b constant float 6x24; c constant float 6x64x24; "
                 "y ms.MoE x l a b c k=2"},
    {"route skinny skinny mix",
     ROUTED("90") "a constant uint8 6x64x32; c constant uint8 6x64x16; " SCALES("s", "6x64x2")
         SCALES("t", "6x64x1") "y ms.QMoE x l a s - c t k=3 block_size=32 activation_type='swiglu' swiglu_fusion=1",
     "route gather tiled tiled mix"},
    {"route skinny skinny mix",
     ROUTED("500") "a constant float 6x24x64; b constant float 6x24; c constant float 6x64x24; "
                   "y ms.MoE x l a b c k=2",
     "route gather tiled tiled mix"},
    {"matvec", GATED("1", "1024", "5", "Relu")},
    {"matvec", LINEAR("1", "14336", "700") "r input float 1x700; y Add r q"},
    {"matvec",
     "x input float 2x1032; s constant float 1032; w constant float 1032x4001; n RMSNormalization x s; y MatMul n w"},
    {"matvec", LINEAR("1", "2056", "601") "y Gelu q"},
    {"matvec", LINEAR("2", "4096", "9") "r input float 2x9; y Add r q"},
    {"matvec", LINEAR("4", "8", "20011") "y Relu q"},
    {"matvec", "x input float 3x64; w constant float 50x64; t Transpose w; y MatMul x t"},
    {"matvec matvec norm", MLP("1")},
    {"matvec matvec norm", MLP("3")},
    {"norm product product map norm", MLP("21")},
    {"map product map",
     "x input float 2x3x8x8; w constant float 6x3x4x4; b constant float 6; y Conv x w b strides=4,4"},
    {"map map map map product",
     "x input float 2x4x11; w constant float 6x2x3; y Conv x w group=2 pads=1,2 dilations=2,"},
    {"map product map map map map map", "x input float 2x4x5; w constant float 4x3x3; b constant float 6; y "
                                        "ConvTranspose x w b group=2 strides=2, pads=1,0 output_padding=1,"},
    {"product map map map map map map",
     IMAGE "w constant float 4x3x2x2; y ConvTranspose x w strides=2,3 dilations=3,1"},

    {"map map map map attention map map map map map map",
     GROUPED("3", "5") "n input int32 2 20,3; t input int32 scalar 21; y,pk,pv ms.GroupQueryAttention x - - k v n t "
                       "cos sin sliding_window_cache=1 local_window_size=5" GROUPED_HEADS},
    {"rotary attention",
     GROUPED("3",
             "9") "e input float 2x0x64; n input int32 2 8,4; t input int32 scalar 9; y ms.GroupQueryAttention x e "
                  "e k v n t cos sin num_heads=8 kv_num_heads=2 do_rotary=1"},
    {"attention", GROUPED("7", "0") "n input int32 2 6,3; t input int32 scalar 7; y,pk,pv ms.GroupQueryAttention x - - "
                                    "k v n t cos sin" GROUPED_HEADS},
    {"map map attention",
     GROUPED("1", "70") "n input int32 2 70; t input int32 scalar 71; p input int64 2x1 70,61; "
                        "y,pk,pv ms.GroupQueryAttention x - - k v n t cos sin p local_window_size=50" GROUPED_HEADS},
    {"map map attention",
     GROUPED("3", "2") "n input int32 2 4; t input int32 scalar 5; m input float 2x1x3x5; "
                       "y,pk,pv ms.GroupQueryAttention x - - k v n t cos sin - m softcap=3.0" GROUPED_HEADS},
    {"attention", NORMED_HEADS("150", "128", "256",
                               "149") "y,pk,pv ms.GroupQueryAttention c d v - - n t cos sin do_rotary=1" NORMED_GROUP},
    {"attention", NORMED_HEADS("1", "64", "128",
                               "0") "y,pk,pv ms.GroupQueryAttention c d v - - n t cos sin do_rotary=1" NORMED_GROUP},
    {"attention",
     NORMED_HEADS("33", "80", "160",
                  "32") "y ms.GroupQueryAttention c d v - - n t cos sin do_rotary=1 rotary_interleaved=1" NORMED_GROUP},
    {"attention", NORMED_HEADS("5", "7", "14", "4") "y,pk,pv ms.GroupQueryAttention c d v - - n t" NORMED_GROUP},
    {"attention", QKV "m input int32 2x5 0,0,1,1,1,1,1,1,0,0; y ms.MultiHeadAttention q k v - m num_heads=2"},
    {"map attention", QKV "m input int32 2x5 1,0,1; y ms.MultiHeadAttention q k v - m num_heads=2"},
    {"map map map attention", QKV "b constant float 192; y ms.MultiHeadAttention q k v b num_heads=2 unidirectional=1"},
    {"map attention",
     "x input float 2x5x192; n Neg x; q,k,v Split n axis=2 num_outputs=3; y ms.MultiHeadAttention q k v num_heads=2"},
    HIDDEN_BY("-10000"),
    HIDDEN_BY("lowest"),
    {"attention", QKV PADDED("-inf") "y Attention q k v m is_causal=1" STANDARD},
    {"attention", MANY_QKV
     "m input float 2x1x150x1 0,-inf,0; e constant int64 4 2,1,150,150; b Expand m e; y Attention q k v b" STANDARD},
    FILTERED_BY("-10000.0"),
    FILTERED_BY("-3.4028234e38"),
    FILTERED_BY("-1.5"),
    {"attention", QKV "m input int32 2 3,0; y ms.MultiHeadAttention q k v - m mask_filter_value=-1.0e39" MULTI_HEAD},
    {"attention", QKV "m input float32 5x5 -1e30,-2e30; y Attention q k v m" STANDARD},
    {"attention", MANY_QKV "y Attention q k v left_window_size=20 right_window_size=9" STANDARD},
    {"attention", QKV "n input int64 2 5,3; y Attention q k v - - - n is_causal=1" STANDARD},
    {"attention", GROUPED("7", "0") "n input int32 2 6; t input int32 scalar 7; s constant float 4 2,0,-1,4; "
                                    "y,pk,pv ms.GroupQueryAttention x - - k v n t cos sin - - s" GROUPED_HEADS},
    {"attention", "q input float 2x4x3x16; k input float 2x2x6x16; v input float 2x2x6x24; m input bool 3x6 "
                  "1,1,0,1; y Attention q k v m"},
    {"product attention", "x input float 13x16; w constant float 16x192; b constant float 192; " PACKED
                          "y ms.PackedAttention x w b o c num_heads=2 scale=0.03125"},
    {"attention", "x input float 13x2x3x32; " PACKED "y ms.PackedMultiHeadAttention x - - - o c num_heads=2"},
    {"attention",
     "x input float 300x2x3x32; o input int32 3x200 0; c input int32 4 0,200,200,300; b input float 1x1x200x200; "
     "y ms.PackedMultiHeadAttention x - - - o c b num_heads=2 @onnx_fuse.bias_is_window=64,64"},
    {"attention", STORED_KEYS("k input float 2x2x9x48; v input float 2x2x9x32") "y " CAUSAL_BY_NOTE},
    {"map map attention",
     STORED_KEYS("p input float 2x2x4x48; r input float 2x2x4x32; a input float 2x2x5x48; c input float 2x2x5x32; "
                 "k Concat p a axis=2; v Concat r c axis=2") "y " CAUSAL_BY_NOTE "; y,k,v outputs"},
    {"rotary", QKV "p input int64 2x5 3,1,4; c constant float 9x4; s constant float 9x4; "
                   "y ms.RotaryEmbedding q p c s num_heads=2 rotary_embedding_dim=8 interleaved=1"},
    {"rotary", "x input float 2x3x5x16; c input float 2x5x8; s input float 2x5x8; y RotaryEmbedding x c s"},
};

const int operator_case_count = sizeof operator_cases / sizeof *operator_cases;
