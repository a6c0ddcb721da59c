#include "ops/filter.h"

#include <math.h>

int filter_radius(Filter filter)
{
    return filter == FILTER_CUBIC ? 2 : 1;
}

double filter_weight(Filter filter, double coefficient, double distance)
{
    double x = fabs(distance), a = coefficient;
    if (x >= filter_radius(filter))
        return 0;
    if (filter != FILTER_CUBIC)
        return 1 - x;
    /* Keys' cubic convolution kernel, in factors. */
    return x <= 1 ? (x - 1) * ((a + 2) * x * x - x - 1) : a * (x - 1) * (x - 2) * (x - 2);
}
