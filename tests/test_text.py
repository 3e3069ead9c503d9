from npuseal.text import format_facts


def test_a_long_label_widens_no_other_line():
    name = "output " + "conv2d/BiasAdd;" * 6
    text = format_facts("Wrote", {"input x": "uint8", name: "int8", "next": "scons"})
    assert text.splitlines() == ["Wrote", "  input x  uint8", f"  {name}  int8", "  next     scons"]
