"""Lets a test catch what a program raises, without being one of that program's handlers."""


def as_test_runner(function):
    """devguard then takes the function for a library's, as it does pytest's own."""
    function.__code__ = function.__code__.replace(co_filename="<test runner>")
    return function
