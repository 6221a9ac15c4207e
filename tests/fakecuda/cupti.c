/* The three ID calls of libcupti.so.13, over the simulated driver. */
#include "fake.h"

CONTROL int cuptiGetGraphId(CUgraph graph, unsigned *id) { return cuGraphGetId(graph, id); }
CONTROL int cuptiGetGraphExecId(CUgraphExec executable, unsigned *id) { return cuGraphExecGetId(executable, id); }
CONTROL int cuptiGetGraphNodeId(CUgraphNode node, unsigned long long *id) { return cuGraphNodeGetToolsId(node, id); }
