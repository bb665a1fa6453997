"""The short form of bench/load.py."""

import load


def test_valid_clients_receive_correct_videos_among_faulty_clients(start_server, shapes, caplog):
    cases = load.create_request_cases(shapes, count=12, side=32, frames=2, steps=2)
    server = start_server(max_jobs=8, upload_timeout_seconds=load.UPLOAD_TIMEOUT_SECONDS)
    result = load.run_load_test(server.url, cases, requests=100, clients=16)
    assert len(result.psnr_db) == 64
    assert result.rejection_count > 0
    assert result.errors == []
    assert [x.getMessage() for x in caplog.records if x.levelname == "ERROR"] == []


def test_load_result_reports_each_error():
    result = load.LoadResult(
        1, [90, 39], 0, failed_jobs=1, resident_mib=[100, 100, 102, 104], max_health_seconds=0
    )
    assert len(result.errors) == 3
