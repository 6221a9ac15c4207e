"""Passes the driver calls that make, change, launch and destroy executables to Python, whoever makes them."""

from cpython.exc cimport PyErr_Fetch, PyErr_Restore, PyErr_SetObject
from cpython.ref cimport PyObject, Py_DECREF, Py_INCREF
from libc.stdint cimport uint32_t, uintptr_t

from cuda_graphkit._cupti import images
from cuda_graphkit._cupti.library import call


cdef extern from "_cupti/types.h" nogil:
    enum:
        CUPTI_API_EXIT
        CUPTI_CB_DOMAIN_DRIVER_API

    ctypedef struct CUpti_CallbackData:
        int callbackSite
        const void* functionParams
        void* functionReturnValue


cdef extern from "Python.h":
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)


ctypedef void (*Callback)(void*, int, uint32_t, const void*) noexcept nogil

# By CUpti_driver_api_trace_cbid, whose values never change.
CALLS = {
    513: "cuGraphInstantiate",
    514: "cuGraphLaunch",
    515: "cuGraphLaunch_ptsz",
    516: "cuGraphExecDestroy",
    538: "cuGraphExecKernelNodeSetParams",
    561: "cuGraphExecUpdate",
    562: "cuGraphExecMemcpyNodeSetParams",
    563: "cuGraphExecMemsetNodeSetParams",
    578: "cuGraphInstantiate_v2",
    586: "cuGraphExecChildGraphNodeSetParams",
    643: "cuGraphInstantiateWithFlags",
    650: "cuGraphNodeSetEnabled",
    656: "cuGraphInstantiateWithParams",
    657: "cuGraphInstantiateWithParams_ptsz",
    692: "cuGraphExecKernelNodeSetParams_v2",
    696: "cuGraphExecUpdate_v2",
    714: "cuGraphExecNodeSetParams",
}

cdef bint[1024] is_graph_call = [number in CALLS for number in range(1024)]
cdef Callback on_load = <Callback><uintptr_t>images.callback_address()
cdef object listener = None


cdef int raise_pending(void* exception) except -1:
    PyErr_SetObject(type(<object>exception), <object>exception)
    Py_DECREF(<object>exception)
    return -1


cdef void notify(uint32_t number, const CUpti_CallbackData* data) noexcept with gil:
    cdef PyObject* raised[3]
    PyErr_Fetch(&raised[0], &raised[1], &raised[2])  # a destructor may run while an exception propagates
    try:
        status = (<int*>data.functionReturnValue)[0] if data.callbackSite == CUPTI_API_EXIT else None
        if listener is not None:
            listener(CALLS[number], <uintptr_t>data.functionParams, status)
    except BaseException as error:
        # A signal handler's exception, such as KeyboardInterrupt, cannot pass through the driver.
        Py_INCREF(error)
        Py_AddPendingCall(raise_pending, <void*>error)
    PyErr_Restore(raised[0], raised[1], raised[2])


cdef void on_event(void* unused, int domain, uint32_t event, const void* data) noexcept nogil:
    if domain == CUPTI_CB_DOMAIN_DRIVER_API and event < 1024 and is_graph_call[event]:
        notify(event, <const CUpti_CallbackData*>data)
    else:
        on_load(unused, domain, event, data)


def callback_address():
    """The subscription's one callback, which hands all other events to the `images` module."""
    return <uintptr_t>on_event


def watch_graph_calls(subscriber, function):
    """Call `function(name, address of the parameters, status)` around each call, or stop if it is None.

    It runs on the calling thread, and the status is None before the call.
    """
    global listener
    listener = function
    for number in CALLS:
        call("cuptiEnableCallback", function is not None, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, number)
