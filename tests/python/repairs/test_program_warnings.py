"""Explaining a fault reads the program's source, and must leave its warnings as they are."""

MIX = "torch.ones(2).cuda() + torch.ones(2)"


# Python prints a warning's source line too, so these programs write the message in two parts.
def test_another_threads_warning_is_shown_while_the_source_is_parsed(program):
    run = program(f"""
        import sys, threading, warnings
        def warn_meanwhile(event, arguments):
            if event == "compile" and "warn_meanwhile" in str(arguments[0]):
                thread = threading.Thread(target=warnings.warn, args=["disk" + " is full"])
                thread.start()
                thread.join()
                print("parsed")
        sys.addaudithook(warn_meanwhile)
        {MIX}
        """).launch()
    assert run.stdout == "parsed\n", run.stderr
    assert "disk is full" in run.stderr


def test_the_filters_stay_and_no_warning_is_shown_again(program):
    run = program(f"""
        import warnings
        torch.ones(2).cuda()
        before = list(warnings.filters)
        for _ in range(2):
            warnings.warn("disk" + " is full")
            {MIX}
        print(warnings.filters == before)
        """).launch()
    assert (run.stdout, run.stderr.count("disk is full")) == ("True\n", 1), run.stderr


def test_source_that_python_warns_about_still_gets_a_hint(program):
    run = program(f"""
        import warnings
        warnings.filterwarnings("error", "invalid escape")
        pattern = "\\d"
        {MIX}
        """).launch()
    assert 'torch.ones(2, device="cuda")' in run.stderr
