#ifndef OPTIMIZER_ATTENTION_RESPELL_H
#define OPTIMIZER_ATTENTION_RESPELL_H

/* Algebra that index maps cannot express, done first so that the analyses need to know only one form of it. */

#include "optimizer/rewrite.h"

/* A spelled-out softmax becomes a Softmax, a factor on rows of scores one on the queries, and V' P' becomes (P V)'. */
Status respell_attention(Rewrite *rw);

#endif
