#ifndef PROTO_MISTAKEN_H
#define PROTO_MISTAKEN_H

/* What people pass by mistake. Each answer reads on from "FILE: ", with a cure, and is NULL if nothing is recognised.
 */

#include "graph/mapping.h"

/* What a download leaves in place of the file: safe to ask of any data. */
const char *mistaken_download(const Mapping *file);
/* Other formats too. Ask only about a file that did not parse. */
const char *mistaken_format(const Mapping *file);

#endif
