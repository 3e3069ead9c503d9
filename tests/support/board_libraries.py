"""Small libraries with the vtables, symbols and version check of a board's TIM-VX and driver."""

from functools import cache

from binaries import CROSS

DRIVER = """
void vxPRINT(int level, const char *format, ...);
int vxLoaded;
int vxCreateContext(void) { return 0; }
int readBinHeader(const unsigned *header) {
    if (CONDITION) {
        vxPRINT(1, "%s[%d]: binary version: 0x%x, current version: 0x%x\\n", __func__, __LINE__, header[1], NEWEST);
        return -10;
    }
    return vxLoaded = header[2];
}
"""
TIM_VX = """
#include <cstddef>
#include <cstdint>
namespace tim::vx {
struct TensorSpec;
enum class QuantType;
int TranslateQuantType(QuantType) { return 1; }
struct ContextImpl { virtual ~ContextImpl(); virtual void CreateGraph(); };
struct GraphImpl {
    virtual ~GraphImpl();
#if NEW
    virtual void SetCompileOption() {}
#endif
    virtual void CreateTensor(const TensorSpec &, const void *) {}
    virtual void A() {} virtual void B() {} virtual void C() {}
    virtual void Compile() {}
    virtual void CompileToBinary(void *, std::size_t *) {}
    virtual void Run() {}
};
struct TensorImpl {
    virtual ~TensorImpl();
    virtual void A() {} virtual void B() {} virtual void C() {} virtual void D() {} virtual void E() {}
    virtual void CopyDataToTensor(const void *, std::uint32_t) {}
    virtual void CopyDataFromTensor(void *) {}
};
ContextImpl::~ContextImpl() {} GraphImpl::~GraphImpl() {} TensorImpl::~TensorImpl() {}
void ContextImpl::CreateGraph() {}
}
extern "C" {
void _ZN3tim2vx7Context6CreateEv() {}
void _ZN3tim2vx3ops3NBGC1EPNS0_5GraphEPKcmm() {}
void _ZN3tim2vx9Operation9BindInputERKSt10shared_ptrINS0_6TensorEE() {}
void _ZN3tim2vx9Operation10BindOutputERKSt10shared_ptrINS0_6TensorEE() {}
}
"""


@cache
def driver_library(newest, flags="-O2", condition="header[1] > NEWEST"):
    """A libOpenVX that refuses NBGs above `newest`."""
    arguments = ["-shared", "-fPIC", "-s", f"-DNEWEST={newest}u", f"-DCONDITION={condition}", *flags.split()]
    inputs = {"a.c": DRIVER.encode(), "b.c": b"void vxPRINT(int level, const char *format, ...) {}"}
    return CROSS.build([*arguments, *inputs], inputs, driver="gcc")


@cache
def tim_vx_library(*, is_new=True, driver="libOpenVX.so", flags=""):
    """With the vtables of 1.2.22, or else of 1.1.57. It needs the driver by this name."""
    inputs = {"a.cc": TIM_VX.encode(), driver: driver_library(0)}
    arguments = ["-std=c++17", "-shared", "-fPIC", "-s", f"-DNEW={is_new:d}", "-Wl,-soname,libtim-vx.so,--no-as-needed"]
    return CROSS.build([*arguments, *flags.split(), *inputs], inputs)
