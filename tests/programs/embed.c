/* A program that embeds Python. */
#include <Python.h>

__attribute__((noipa)) int host(void) {
    return PyRun_SimpleString("def embedded():\n    return bytearray(333333)\nkept = embedded()") != 0;
}

int main(void) {
    Py_Initialize();
    return host() + 2 * (Py_FinalizeEx() != 0);
}
