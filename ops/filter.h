#ifndef OPS_FILTER_H
#define OPS_FILTER_H

/* The weights that interpolation gives to samples. */

typedef enum { FILTER_NEAREST, FILTER_LINEAR, FILTER_CUBIC } Filter;

#define USUAL_CUBIC_COEFFICIENT (-0.75F)

/* How far a linear or cubic filter reaches to each side. */
int filter_radius(Filter filter);
/* The weight of a sample at this distance. `coefficient` shapes the cubic filter. */
double filter_weight(Filter filter, double coefficient, double distance);

#endif
