"""The guest is slow, so the quick form has only what a local folder cannot show: caches, and the server's locks."""

import pytest

QUICK = {
    "test_the_mounts_are_different_clients_with_locks_and_without",
    "test_of_hosts_that_start_at_once_one_writes_and_keeps_its_rows[locks]",
    "test_of_hosts_that_start_at_once_one_writes_and_keeps_its_rows[lockless]",
    "test_an_old_handle_does_not_write_back_what_another_host_overwrote",
    "test_a_tensor_that_was_kept_does_not_hide_new_rows",
    "test_a_killed_writer_loses_its_turn_and_no_row",
    "test_a_reader_elsewhere_sees_the_rows_that_are_flushed[write(path)-locks]",
    "test_a_buffer_is_read_elsewhere_only_while_it_is_flushed[locks]",
    "test_a_store_that_nobody_writes_stays_cached",
    "test_a_store_that_another_host_has_replaced_says_so[pread]",
    "test_making_and_removing_files_leaves_no_litter[build_that_widens]",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    assert {item.name for item in items} >= QUICK
    for item in items:
        if item.name not in QUICK:
            item.add_marker(pytest.mark.slow)
