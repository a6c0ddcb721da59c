/* Prints the operator table, one entry a line: domain, name and first opset, with tabs between them. */

#include "ops/op.h"

#include <stdio.h>

int main(void)
{
    const OpDef *op;
    for (size_t i = 0; (op = op_at(i)); i++)
        printf("%s\t%s\t%d\n", op->domain, op->name, op->since_opset);
    return 0;
}
