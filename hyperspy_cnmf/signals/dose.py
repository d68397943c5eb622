"""Electron dose, for planning a pair of scans."""

import math

from .._utils.table import Table
from .._utils.validation import check_array

ELECTRONS_PER_PICOCOULOMB = 1e-12 / 1.602176634e-19


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if check_array(value, name, (), "a number") <= 0:
            raise ValueError(f"{name} must be greater than zero, not {value}.")


def dose_rate(current: float, convergence_angle: float, defocus: float, probe_size: float) -> float:
    """Electrons per nm² per second under the probe.

    The probe is an even disc. Its diameter is `probe_size` and ``2 * convergence_angle *
    defocus`` added in quadrature.

    Parameters
    ----------
    current : float
        In pA.
    convergence_angle : float
        The semi-angle, in mrad.
    defocus : float
        In nm, of either sign.
    probe_size : float
        The diameter in focus, in nm.

    Returns
    -------
    float
        The dose rate.

    Examples
    --------
    >>> from hyperspy_cnmf import dose_rate
    >>> f"{dose_rate(20, 30, 0, 0.2):.0e} in focus, {dose_rate(20, 30, 500, 0.2):.0e} at 500 nm"
    '4e+09 in focus, 2e+05 at 500 nm'
    """
    _check_positive(current=current, convergence_angle=convergence_angle, probe_size=probe_size)
    check_array(defocus, "defocus", (), "a number")
    diameter = math.hypot(probe_size, 2e-3 * convergence_angle * defocus)
    return current * ELECTRONS_PER_PICOCOULOMB / (math.pi * diameter**2 / 4)


def plan_dose(
    current: float,
    convergence_angle: float,
    probe_size: float,
    *,
    field: tuple[float, float],
    hsr_shape: tuple[int, int],
    hsr_dwell: float,
    hsf_shape: tuple[int, int],
    hsf_dwell: float,
    hsf_defocus: float = 0.0,
    single_dwell: float | None = None,
) -> Table:
    """Time, dose and peak dose rate of a planned pair, beside a single scan on the fine grid.

    Parameters
    ----------
    current, convergence_angle, probe_size : float
        As for :func:`dose_rate`: in pA, mrad and nm.
    field : (float, float)
        The size of the region, in nm.
    hsr_shape, hsf_shape : (int, int)
        The pixels of each scan.
    hsr_dwell, hsf_dwell : float
        Seconds per pixel.
    hsf_defocus : float
        In nm. The HSR and the single scan are in focus.
    single_dwell : float, optional
        Seconds per pixel of the single scan. By default, the HSF's.

    Returns
    -------
    Table
        Rows "HSR", "HSF", "pair" and "single scan". Columns "time" (s, without read-out and
        flyback), "dose" (electrons per nm² of the field) and "peak_dose_rate" (per nm² per s).

    Examples
    --------
    >>> from hyperspy_cnmf import plan_dose
    >>> plan_dose(20, 30, 0.2, field=(512, 512), hsr_shape=(150, 150), hsr_dwell=0.02,
    ...           hsf_shape=(35, 35), hsf_dwell=0.2, hsf_defocus=500)
                 time       dose  peak_dose_rate
    HSR           450  2.143e+05       3.973e+09
    HSF           245  1.167e+05       1.766e+05
    pair          695   3.31e+05       3.973e+09
    single scan  4500  2.143e+06       3.973e+09
    """
    single_dwell = hsf_dwell if single_dwell is None else single_dwell
    _check_positive(hsr_dwell=hsr_dwell, hsf_dwell=hsf_dwell, single_dwell=single_dwell)
    for name, sides in {"field": field, "hsr_shape": hsr_shape, "hsf_shape": hsf_shape}.items():
        _check_positive(**{name: check_array(sides, name, (2,), "two numbers").min()})

    def compute_row(time: float, *defocus_values: float) -> dict[str, float]:
        rate = max(
            dose_rate(current, convergence_angle, defocus, probe_size) for defocus in defocus_values
        )
        dose = current * ELECTRONS_PER_PICOCOULOMB * time / math.prod(field)
        return {"time": time, "dose": dose, "peak_dose_rate": rate}

    hsr_time = math.prod(hsr_shape) * hsr_dwell
    hsf_time = math.prod(hsf_shape) * hsf_dwell
    return Table(
        {
            "HSR": compute_row(hsr_time, 0),
            "HSF": compute_row(hsf_time, hsf_defocus),
            "pair": compute_row(hsr_time + hsf_time, 0, hsf_defocus),
            "single scan": compute_row(math.prod(hsr_shape) * single_dwell, 0),
        }
    )
