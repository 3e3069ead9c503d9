// Compiled to assembly and never linked: a pointer to a virtual method holds its offset in the vtable.
#include "tim/vx/context.h"
#include "tim/vx/graph.h"
#include "tim/vx/tensor.h"

using namespace tim::vx;

extern "C" {
std::shared_ptr<Graph> (Context::*Context_CreateGraph)() = &Context::CreateGraph;
std::shared_ptr<Tensor> (Graph::*Graph_CreateTensor)(const TensorSpec&, const void*) = &Graph::CreateTensor;
auto Graph_Compile = &Graph::Compile;
auto Graph_CompileToBinary = &Graph::CompileToBinary;
auto Graph_Run = &Graph::Run;
auto Tensor_CopyDataToTensor = &Tensor::CopyDataToTensor;
auto Tensor_CopyDataFromTensor = &Tensor::CopyDataFromTensor;
}
