/* A program that starts Python twice, and leaves the second one holding 20,000 small objects. */
#include <Python.h>
#include <unistd.h>

int main(void) {
    Py_Initialize();
    if (PyRun_SimpleString("first = [{'n': n} for n in range(100)]") != 0 || Py_FinalizeEx() != 0) return 1;
    Py_Initialize();
    _exit(PyRun_SimpleString("def second(): return bytes(100)\nkept = [second() for _ in range(20_000)]") != 0);
}
