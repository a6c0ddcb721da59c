#ifndef OPS_MICROSOFT_DEFAULTS_H
#define OPS_MICROSOFT_DEFAULTS_H

/* What absent attributes mean, for every implementation of these operators. */

#define QUICK_GELU_ALPHA 1.702F
#define SKIP_NORM_EPSILON 1e-12F /* also of EmbedLayerNormalization */
#define PLAIN_NORM_EPSILON 1e-5F

#endif
