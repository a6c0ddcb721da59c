#ifndef OPS_DEPENDENCE_H
#define OPS_DEPENDENCE_H

/*
 * Helpers for the operators' `depends` functions. Such a function starts from "every element of the input" and narrows
 * that axis by axis, so whatever it leaves unsaid is safe.
 */

#include "ops/infer.h"

/* Along this axis only the element at `index` counts. */
void follow_axis(Dependence *on, int axis, Dim index);
/* An axis of the input is one of the output's, or is broadcast to it. */
void follow_result_axis(const Link *link, int axis, int result_axis, Dependence *on);
/* The input's axes [0, count) are the output's from `first` on, or are broadcast to them. */
void follow_broadcast(const Link *link, int count, int first, Dependence *on);
/* The input is broadcast to the output, and combined along these of the output's axes. */
void follow_except(const Link *link, const Axes *combined, Dependence *on);
/* The output lacks these axes of the input, or has them at size 1. */
void follow_unreduced(const Link *link, const Axes *reduced, Dependence *on);

/* Each of these is a `depends`. */
void depends_elementwise(const Link *link, Dependence *on);
/* The same for input 0 alone. */
void depends_on_same_element(const Link *link, Dependence *on);
void depends_along_last_axis(const Link *link, Dependence *on);
/* For [batch, channel, ...]. */
void depends_within_channel(const Link *link, Dependence *on);
/* From the attribute "axis" on, which is the last by default. */
void depends_from_axis_on(const Link *link, Dependence *on);
/* A product of input 0 and the input that is FOR_WEIGHT, with any addend that is FOR_BIAS. */
void depends_as_product(const Link *link, Dependence *on);

#endif
