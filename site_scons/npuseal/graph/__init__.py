"""From a Jinja-templated definition to a typed graph, its reference results and its TIM-VX form."""
